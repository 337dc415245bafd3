// Puts, gets, scans and a transaction.
//
//     cc orders.c $(pkg-config --cflags --libs farleaf) -o orders
//     ./orders farleaf://127.0.0.1:7600

#include <farleaf.h>
#include <stdio.h>
#include <stdlib.h>

static void check(farleaf_status status) {
    if (status != FARLEAF_OK) {
        fprintf(stderr, "orders: %s\n", farleaf_message());
        exit(1);
    }
}

// Moves an order from one key to another. It may be called more than once.
static farleaf_status ship(farleaf_transaction *tx, void *orders) {
    farleaf_bytes order;
    farleaf_status status = farleaf_transaction_get(tx, orders, farleaf_text("open/1001"), &order);
    if (status == FARLEAF_OK) {
        farleaf_slice value = {order.data, order.len};
        status = farleaf_transaction_put(tx, orders, farleaf_text("shipped/1001"), value);
    }
    if (status == FARLEAF_OK) {
        status = farleaf_transaction_delete(tx, orders, farleaf_text("open/1001"));
    }
    farleaf_bytes_free(&order);
    return status;
}

int main(int argc, char **argv) {
    farleaf_client *client;
    farleaf_tree *orders;
    check(farleaf_connect(argc > 1 ? argv[1] : "farleaf://127.0.0.1:7600", NULL, &client));
    check(farleaf_open_tree(client, "orders", &orders));

    check(farleaf_put(orders, farleaf_text("open/1001"), farleaf_text("two pears")));
    check(farleaf_put(orders, farleaf_text("open/1002"), farleaf_text("a plum")));
    check(farleaf_transact(client, ship, orders));

    char buffer[64];
    size_t len;
    check(farleaf_get_into(orders, farleaf_text("shipped/1001"), buffer, sizeof buffer, &len));
    printf("shipped: %.*s\n", (int)len, buffer);

    farleaf_scan *scan;
    farleaf_slice key, value;
    farleaf_status status;
    check(farleaf_scan_prefix(orders, farleaf_text("open/"), 0, FARLEAF_NO_LIMIT, &scan));
    while ((status = farleaf_scan_next(scan, &key, &value)) != FARLEAF_END) {
        check(status);
        printf("%.*s: %.*s\n", (int)key.len, (const char *)key.data, (int)value.len,
               (const char *)value.data);
    }
    farleaf_scan_free(scan);

    farleaf_tree_free(orders);
    check(farleaf_close(client));
    return 0;
}
