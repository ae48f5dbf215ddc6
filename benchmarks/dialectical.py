"""Table 1 of the dialectical paper, class counts, and times over that of k-means."""

from harness import load_brainweb, parse_arguments, print_table, time_interleaved

import napari_mrclust as mr
from napari_mrclust.metrics.fidelity import INDICES

WHOLE_HEAD = {"mask": "none", "scaling": "shared"}
METHODS = {
    "Kohonen": mr.Kohonen(n_clusters=13),
    "Fuzzy c-means": mr.FuzzyCMeans(n_clusters=13),
    "k-means": mr.KMeans(n_clusters=13),
    "ODC": mr.ODC.preset("paper"),
}
# Santos et al., arXiv 1712.01694, as printed; "16 ± 31" looks like a misprint.
PAPER = {
    "Kohonen": ("50 ± 5", "10 ± 3", "186 ± 52", "13 ± 2", "26 ± 2"),
    "Fuzzy c-means": ("106 ± 15", "10 ± 2", "258 ± 81", "16 ± 31", "24 ± 2"),
    "k-means": ("84 ± 22", "13 ± 4", "347 ± 261", "18 ± 5", "24 ± 3"),
    "ODC": ("50 ± 3", "12 ± 2", "249 ± 60", "15 ± 2", "25 ± 1"),
}
SEEDS = range(10)


def reproduce_table_1(volume):
    comparison = mr.compare(volume, METHODS, axis=2, **WHOLE_HEAD)
    headers, rows = [index.upper() for index in INDICES], []
    for name, row in comparison.table.iterrows():
        measured = [f"{row[i]:.1f} ± {row[f'{i}_sd']:.1f}" for i in INDICES]
        for source, classes, cells in (
            ("here", int(row.classes), measured),
            ("paper", 13, PAPER[name]),
        ):
            start = {"Method": name, "Source": source, "Classes": classes}
            rows.append(start | dict(zip(headers, cells, strict=True)))
    print_table(rows, "Table 1: mean and deviation over sagittal slices")
    pairs = comparison.pairs.query("method == 'ODC' and index == 'rmse'")
    print_table(pairs.iloc[:, 2:].to_dict("records"), "RMSE of ODC against the others")


def measure_axial_rmse(volume):
    rows = []
    for name in ("Kohonen", "ODC"):
        results = (
            mr.cluster(volume, METHODS[name], seed=s, **WHOLE_HEAD) for s in SEEDS
        )
        errors = [result.fidelity().per_slice.rmse.mean() for result in results]
        rows.append({"Method": name, "Best": min(errors), "Worst": max(errors)})
    print_table(rows, f"Mean RMSE over axial slices, {len(SEEDS)} seeds")


def count_classes(volume, mask):
    rows = []
    for name in ("odc", "odm"):
        row = {"Method": name}
        for title, region in (("Brain mask", mask), ("Head without air", "auto")):
            results = (mr.cluster(volume, name, mask=region, seed=s) for s in SEEDS)
            row[title] = " ".join(str(len(result.centers)) for result in results)
        rows.append(row)
    print_table(rows, "Classes found with the defaults, seed by seed")


def time_against_kmeans(volume):
    def make_label_call(method):
        return lambda: mr.cluster(volume, method, **WHOLE_HEAD).labels.compute().max()

    rows = []
    for count in (3, 13):
        names = ("kmeans", "fcm", "som", "pcm", "pfcm", "gk", "gkpfcm")
        methods = {name: mr.methods()[name](n_clusters=count) for name in names}
        for cls in (mr.ODC, mr.ODM):
            methods[cls.kind] = cls() if count == 3 else cls.preset("paper")
        seconds, _ = time_interleaved(
            {name: make_label_call(m) for name, m in methods.items()}
        )
        ratios = {name: t / seconds["kmeans"] for name, t in seconds.items()}
        rows.append({"Classes": count, **ratios})
    print_table(
        rows, "Time over that of k-means (ODC, ODM: defaults, then the paper's)"
    )


def add_arguments(parser):
    parser.add_argument("--no-timing", action="store_true", help="quality figures only")


if __name__ == "__main__":
    args = parse_arguments(__doc__, add_arguments)
    volume, mask, _ = load_brainweb(args.data)
    reproduce_table_1(volume)
    measure_axial_rmse(volume)
    count_classes(volume, mask)
    if not args.no_timing:
        time_against_kmeans(volume)
