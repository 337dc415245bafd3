"""A pool of processes that fill one tree, and count their work in it."""

import multiprocessing

import farleaf


def store_square(tree: farleaf.Tree, number: int) -> None:
    tree[f"square/{number:03}"] = str(number * number)
    tree.increment("done")


def main() -> None:
    with farleaf.local() as client:
        tree = client.open_tree("squares")
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.starmap(store_square, [(tree, number) for number in range(100)])
            # Workers that end by themselves give back the memory that they have leased.
            pool.close()
            pool.join()
        print(tree.increment("done", 0), "squares, of which the greatest are:")
        for key, value in tree.items(prefix="square/", reverse=True, limit=2):
            print(key.decode(), value.decode())


if __name__ == "__main__":
    main()
