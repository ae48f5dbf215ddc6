"""Brain analysis: atlas registration, extraction, tissues, structures and lesions."""
