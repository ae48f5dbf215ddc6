name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        qt: [pyqt6, pyside6]
    steps:
      - uses: actions/checkout@v7
      - run: .ci/run
        env:
          QT: ${{ matrix.qt }}
