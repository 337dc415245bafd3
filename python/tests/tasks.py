"""What workers run. It is apart so that they need not import pytest."""

import os


def double(client, tree, number):
    tree[f"double/{number:02}"] = str(2 * int(tree[f"given/{number:02}"]))
    client.transact(lambda tx: tx.put(tree, "sum", str(int(tx.get(tree, "sum")) + number)))
    return os.getpid(), id(client), id(tree)
