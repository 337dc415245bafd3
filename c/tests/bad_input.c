// Null pointers and bad lengths are errors, and nothing is read through them.

#include "harness.h"

#define NULL_IS(call, what) INVALID(call, what " is a null pointer")
#define NO_PLACE(call) NULL_IS(call, "result")

static const farleaf_slice hollow = {NULL, 3};

static farleaf_status try_nulls(farleaf_transaction *tx, void *tree) {
    farleaf_slice k = T("k");
    farleaf_bytes value;
    NULL_IS(farleaf_transaction_get(tx, NULL, k, &value), "tree");
    NO_PLACE(farleaf_transaction_get(tx, tree, k, NULL));
    NULL_IS(farleaf_transaction_get_many(tx, NULL, &k, 1, &value), "tree");
    NULL_IS(farleaf_transaction_put(tx, NULL, k, k), "tree");
    NULL_IS(farleaf_transaction_put(tx, tree, k, hollow), "value");
    NULL_IS(farleaf_transaction_put_expiring(tx, NULL, k, k, 1), "tree");
    NULL_IS(farleaf_transaction_delete(tx, NULL, k), "tree");
    return FARLEAF_OK;
}

static void null_handles(farleaf_tree *tree) {
    farleaf_slice k = T("k");
    farleaf_entry entry = {k, k};
    farleaf_bytes value;
    farleaf_scan *scan;
    farleaf_loader *loader;
    farleaf_tree *opened;
    uint64_t number;
    size_t len;

    NULL_IS(farleaf_open_tree(NULL, "t", &opened), "client");
    NULL_IS(farleaf_find_tree(NULL, "t", &opened), "client");
    NULL_IS(farleaf_drop_tree(NULL, "t"), "client");
    NULL_IS(farleaf_transact(NULL, try_nulls, tree), "client");
    NULL_IS(farleaf_loader_new(NULL, "t", &loader), "client");
    NULL_IS(farleaf_get(NULL, k, &value), "tree");
    NULL_IS(farleaf_get_into(NULL, k, NULL, 0, &len), "tree");
    NULL_IS(farleaf_put(NULL, k, k), "tree");
    NULL_IS(farleaf_delete(NULL, k), "tree");
    NULL_IS(farleaf_compare_and_swap(NULL, k, NULL, NULL, NULL), "tree");
    NULL_IS(farleaf_increment(NULL, k, 1, NULL), "tree");
    NULL_IS(farleaf_get_many(NULL, &k, 1, &value), "tree");
    NULL_IS(farleaf_put_many(NULL, &entry, 1), "tree");
    NULL_IS(farleaf_delete_many(NULL, &k, 1, NULL), "tree");
    NULL_IS(farleaf_put_expiring(NULL, k, k, 1), "tree");
    NULL_IS(farleaf_compare_and_swap_expiring(NULL, k, NULL, k, 1, NULL), "tree");
    NULL_IS(farleaf_expire(NULL, k, 1), "tree");
    NULL_IS(farleaf_persist(NULL, k), "tree");
    NULL_IS(farleaf_time_to_live(NULL, k, &number), "tree");
    NULL_IS(farleaf_scan_range(NULL, NULL, NULL, 0, 1, &scan), "tree");
    NULL_IS(farleaf_scan_prefix(NULL, k, 0, 1, &scan), "tree");
    NULL_IS(farleaf_count_range(NULL, NULL, NULL, &number), "tree");
    NULL_IS(farleaf_count_prefix(NULL, k, &number), "tree");
    NULL_IS(farleaf_delete_range(NULL, NULL, NULL, NULL), "tree");
    NULL_IS(farleaf_delete_prefix(NULL, k, NULL), "tree");
    NULL_IS(farleaf_scan_next(NULL, NULL, NULL), "scan");
    NULL_IS(farleaf_loader_push(NULL, k, k), "loader");
    NULL_IS(farleaf_loader_finish(NULL, false, NULL), "loader");
    NULL_IS(farleaf_transaction_get(NULL, tree, k, &value), "transaction");
    NULL_IS(farleaf_transaction_get_many(NULL, tree, &k, 1, &value), "transaction");
    NULL_IS(farleaf_transaction_put(NULL, tree, k, k), "transaction");
    NULL_IS(farleaf_transaction_put_expiring(NULL, tree, k, k, 1), "transaction");
    NULL_IS(farleaf_transaction_delete(NULL, tree, k), "transaction");
    NULL_IS(farleaf_options_set_timeout(NULL, 1), "options");
    NULL_IS(farleaf_options_set_cache_bytes(NULL, 1), "options");
    NULL_IS(farleaf_options_set_connections(NULL, 1), "options");
    NULL_IS(farleaf_options_set_secret(NULL, k), "options");
    NULL_IS(farleaf_options_set_secret_file(NULL, "path"), "options");
    NULL_IS(farleaf_options_set_rdma(NULL, NULL, -1, -1), "options");
    CHECK(!opened && !loader && !scan && !value.data && number == 0 && len == 0);

    OK(farleaf_close(NULL));
    farleaf_options_free(NULL);
    farleaf_tree_free(NULL);
    farleaf_scan_free(NULL);
    farleaf_loader_free(NULL);
    farleaf_bytes_free(NULL);
}

void test_null_pointers(farleaf_client *client, farleaf_tree *tree) {
    farleaf_slice k = T("k");
    farleaf_bytes value;
    farleaf_client *connected = client;
    farleaf_tree *opened;
    size_t len;
    null_handles(tree);

    NO_PLACE(farleaf_options_new(NULL));
    NO_PLACE(farleaf_connect("no URL", NULL, NULL));
    NO_PLACE(farleaf_open_tree(client, "t", NULL));
    NO_PLACE(farleaf_find_tree(client, "t", NULL));
    NO_PLACE(farleaf_loader_new(client, "t", NULL));
    NO_PLACE(farleaf_get(tree, k, NULL));
    NO_PLACE(farleaf_get_into(tree, k, NULL, 0, NULL));
    NO_PLACE(farleaf_time_to_live(tree, k, NULL));
    NO_PLACE(farleaf_scan_range(tree, NULL, NULL, 0, 1, NULL));
    NO_PLACE(farleaf_scan_prefix(tree, k, 0, 1, NULL));
    NO_PLACE(farleaf_count_range(tree, NULL, NULL, NULL));
    NO_PLACE(farleaf_count_prefix(tree, k, NULL));

    NULL_IS(farleaf_connect(NULL, NULL, &connected), "URL");
    CHECK(!connected);
    NULL_IS(farleaf_open_tree(client, NULL, &opened), "name");
    NULL_IS(farleaf_put(tree, T(NULL), k), "key");
    NULL_IS(farleaf_put(tree, k, hollow), "value");
    NULL_IS(farleaf_compare_and_swap(tree, k, &hollow, NULL, NULL), "value");
    NULL_IS(farleaf_delete_prefix(tree, T(NULL), NULL), "bound");
    NULL_IS(farleaf_delete_range(tree, NULL, &hollow, NULL), "bound");
    NULL_IS(farleaf_get_into(tree, k, NULL, 1, &len), "buffer");
    NULL_IS(farleaf_get_many(tree, NULL, 1, &value), "array of keys");
    NULL_IS(farleaf_get_many(tree, &k, 1, NULL), "array of values");
    NULL_IS(farleaf_get_many(tree, &hollow, 1, &value), "key");
    NULL_IS(farleaf_put_many(tree, NULL, 1), "array of entries");
    NULL_IS(farleaf_delete_many(tree, NULL, 1, NULL), "array of keys");
    NULL_IS(farleaf_transact(client, NULL, NULL), "body");
    OK(farleaf_transact(client, try_nulls, tree));
}

void test_bad_lengths(farleaf_client *client, farleaf_tree *tree) {
    // The sanitizer would see a read past this one byte.
    char *byte = calloc(1, 1);
    farleaf_slice k = T("k"), negative = {byte, (size_t)-1};
    farleaf_slice long_key = {byte, FARLEAF_MAX_KEY_BYTES + 1};
    farleaf_slice long_value = {byte, FARLEAF_MAX_VALUE_BYTES + 1};
    farleaf_entry entries[] = {{k, k}, {k, long_value}};
    farleaf_bytes value;
    farleaf_scan *scan;
    farleaf_tree *opened;
    size_t len;

    INVALID(farleaf_get(tree, long_key, &value), "the key is 513 bytes long, and the limit is 512");
    INVALID(farleaf_put(tree, negative, k), "the limit is 512");
    INVALID(farleaf_put(tree, k, long_value), "the limit is 1048576");
    INVALID(farleaf_put_many(tree, entries, COUNT(entries)), "the limit is 1048576");
    CHECK(holds(tree, "k", NULL));
    INVALID(farleaf_scan_prefix(tree, negative, 0, 1, &scan), "the limit is 513");
    INVALID(farleaf_scan_prefix(tree, k, 4, 1, &scan), "no flags 0x4");
    INVALID(farleaf_get_into(tree, k, byte, (size_t)-1, &len), "capacity");
    INVALID(farleaf_get_many(tree, &k, FARLEAF_MAX_BATCH_KEYS + 1, &value), "the batch has");
    INVALID(farleaf_put_many(tree, entries, (size_t)-1), "the batch has");
    INVALID(farleaf_delete_many(tree, &k, (size_t)-1, NULL), "the batch has");
    INVALID(farleaf_open_tree(client, "", &opened), "name");
    INVALID(farleaf_open_tree(client, "\xff", &opened), "not UTF-8");
    free(byte);
}
