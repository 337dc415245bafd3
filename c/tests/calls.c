// What each call does with good arguments.

#include <unistd.h>

#include "harness.h"

void test_one_key(farleaf_client *, farleaf_tree *tree) {
    CHECK(strchr(farleaf_version(), '.'));
    CHECK(holds(tree, "pear", NULL) && strstr(farleaf_message(), "no such key"));
    OK(farleaf_put(tree, T("pear"), T("green")));
    CHECK(holds(tree, "pear", "green"));
    OK(farleaf_delete(tree, T("pear")));
    CHECK(farleaf_delete(tree, T("pear")) == FARLEAF_NOT_FOUND);

    farleaf_slice nothing = {NULL, 0};
    OK(farleaf_put(tree, nothing, nothing));
    CHECK(holds(tree, "", ""));

    char *largest = malloc(FARLEAF_MAX_VALUE_BYTES);
    for (size_t at = 0; at < FARLEAF_MAX_VALUE_BYTES; at++) largest[at] = (char)(at % 251);
    farleaf_slice key = {largest, FARLEAF_MAX_KEY_BYTES};
    farleaf_bytes value;
    OK(farleaf_put(tree, key, (farleaf_slice){largest, FARLEAF_MAX_VALUE_BYTES}));
    OK(farleaf_get(tree, key, &value));
    CHECK(value.len == FARLEAF_MAX_VALUE_BYTES && memcmp(value.data, largest, value.len) == 0);
    farleaf_bytes_free(&value);
    CHECK(!value.data && value.len == 0);
    farleaf_bytes_free(&value);
    free(largest);

    int64_t sum;
    OK(farleaf_increment(tree, T("n"), 5, NULL));
    OK(farleaf_increment(tree, T("n"), -7, &sum));
    CHECK(sum == -2);
    CHECK(farleaf_increment(tree, T("n"), INT64_MIN, &sum) == FARLEAF_INVALID_ARGUMENT && sum == 0);
}

void test_own_buffer(farleaf_client *, farleaf_tree *tree) {
    const char *text = "a value that is too long to be held in its leaf, or inline in a result";
    size_t len, full = strlen(text);
    char *buffer = calloc(full, 1);
    OK(farleaf_put(tree, T("long"), T(text)));
    OK(farleaf_put(tree, T("empty"), T("")));

    CHECK(farleaf_get_into(tree, T("long"), NULL, 0, &len) == FARLEAF_BUFFER_TOO_SMALL);
    CHECK(len == full);
    CHECK(farleaf_get_into(tree, T("long"), buffer, full - 1, &len) == FARLEAF_BUFFER_TOO_SMALL);
    CHECK(len == full && buffer[0] == 0);
    OK(farleaf_get_into(tree, T("long"), buffer, full, &len));
    CHECK(equal(buffer, len, text));
    CHECK(farleaf_get_into(tree, T("none"), buffer, full, &len) == FARLEAF_NOT_FOUND && len == 0);
    CHECK(farleaf_get_into(tree, T("empty"), NULL, 0, &len) == FARLEAF_OK && len == 0);
    free(buffer);
}

void test_compare_and_swap(farleaf_client *, farleaf_tree *tree) {
    farleaf_slice a = T("a"), b = T("b"), empty = T("");
    farleaf_bytes found;
    CHECK(farleaf_compare_and_swap(tree, T("k"), &empty, &a, &found) == FARLEAF_MISMATCH);
    CHECK(!found.data);
    OK(farleaf_compare_and_swap(tree, T("k"), NULL, &a, &found));
    CHECK(farleaf_compare_and_swap(tree, T("k"), NULL, &b, NULL) == FARLEAF_MISMATCH);
    CHECK(farleaf_compare_and_swap(tree, T("k"), &b, &b, &found) == FARLEAF_MISMATCH);
    CHECK(equal(found.data, found.len, "a"));
    farleaf_bytes_free(&found);
    OK(farleaf_compare_and_swap(tree, T("k"), &a, &b, NULL));
    CHECK(holds(tree, "k", "b"));
    OK(farleaf_compare_and_swap(tree, T("k"), &b, NULL, NULL));
    CHECK(holds(tree, "k", NULL));
}

void test_batches(farleaf_client *, farleaf_tree *tree) {
    farleaf_entry entries[] = {{T("a"), T("1")}, {T("b"), T("")}, {T("a"), T("2")}};
    farleaf_slice keys[] = {T("b"), T("none"), T("a")};
    farleaf_bytes values[COUNT(keys)];
    uint64_t deleted;
    OK(farleaf_put_many(tree, entries, COUNT(entries)));
    OK(farleaf_get_many(tree, keys, COUNT(keys), values));
    CHECK(equal(values[0].data, values[0].len, "") && !values[1].data);
    CHECK(equal(values[2].data, values[2].len, "2"));
    for (size_t at = 0; at < COUNT(values); at++) farleaf_bytes_free(&values[at]);
    OK(farleaf_delete_many(tree, keys, COUNT(keys), &deleted));
    CHECK(deleted == 2 && holds(tree, "a", NULL));

    OK(farleaf_put_many(tree, NULL, 0));
    OK(farleaf_get_many(tree, NULL, 0, NULL));
    OK(farleaf_delete_many(tree, NULL, 0, NULL));
}

// Whether the scan gives these entries, written as "key=value ". It frees the scan.
static bool gives(farleaf_scan *scan, const char *expected) {
    char all[256] = "";
    farleaf_slice key, value;
    while (farleaf_scan_next(scan, &key, &value) == FARLEAF_OK) {
        strcat(strncat(all, key.data, key.len), "=");
        strcat(value.len ? strncat(all, value.data, value.len) : all, " ");
    }
    bool has_ended = farleaf_scan_next(scan, &key, NULL) == FARLEAF_END && key.len == 0;
    farleaf_scan_free(scan);
    return has_ended && strcmp(all, expected) == 0;
}

static void put_letters(farleaf_tree *tree) {
    farleaf_entry all[] = {{T("a"), T("1")}, {T("ba"), T("2")}, {T("bb"), T("3")}, {T("c"), T("4")}};
    OK(farleaf_put_many(tree, all, COUNT(all)));
}

void test_scans(farleaf_client *, farleaf_tree *tree) {
    farleaf_slice ba = T("ba"), c = T("c");
    farleaf_scan *scan;
    put_letters(tree);
    OK(farleaf_scan_range(tree, NULL, NULL, 0, FARLEAF_NO_LIMIT, &scan));
    CHECK(gives(scan, "a=1 ba=2 bb=3 c=4 "));
    OK(farleaf_scan_range(tree, &ba, &c, FARLEAF_REVERSE, FARLEAF_NO_LIMIT, &scan));
    CHECK(gives(scan, "bb=3 ba=2 "));
    OK(farleaf_scan_range(tree, &c, &ba, 0, FARLEAF_NO_LIMIT, &scan));
    CHECK(gives(scan, ""));
    OK(farleaf_scan_range(tree, NULL, NULL, FARLEAF_REVERSE | FARLEAF_KEYS_ONLY, 2, &scan));
    CHECK(gives(scan, "c= bb= "));
    OK(farleaf_scan_prefix(tree, T("b"), FARLEAF_KEYS_ONLY, FARLEAF_NO_LIMIT, &scan));
    CHECK(gives(scan, "ba= bb= "));
    OK(farleaf_scan_prefix(tree, T(""), 0, 0, &scan));
    CHECK(gives(scan, ""));

    // Many leaves, from a scan that is freed before its end.
    char key[16];
    for (int number = 0; number < 2000; number++) {
        snprintf(key, sizeof key, "n%05d", number);
        OK(farleaf_put(tree, T(key), T(key)));
    }
    OK(farleaf_scan_prefix(tree, T("n"), 0, FARLEAF_NO_LIMIT, &scan));
    for (int number = 0; number < 1999; number++) {
        farleaf_slice value;
        snprintf(key, sizeof key, "n%05d", number);
        OK(farleaf_scan_next(scan, NULL, &value));
        CHECK(equal(value.data, value.len, key));
    }
    farleaf_scan_free(scan);
}

void test_ranges(farleaf_client *, farleaf_tree *tree) {
    farleaf_slice bb = T("bb");
    uint64_t count;
    put_letters(tree);
    CHECK(farleaf_count_range(tree, NULL, &bb, &count) == FARLEAF_OK && count == 2);
    CHECK(farleaf_count_prefix(tree, T(""), &count) == FARLEAF_OK && count == 4);
    CHECK(farleaf_delete_range(tree, &bb, NULL, &count) == FARLEAF_OK && count == 2);
    CHECK(farleaf_delete_prefix(tree, T("b"), &count) == FARLEAF_OK && count == 1);
    CHECK(farleaf_count_range(tree, NULL, NULL, &count) == FARLEAF_OK && count == 1);
    CHECK(holds(tree, "a", "1"));
}

enum { HOUR_MS = 3600000 };

static bool has_hours_left(farleaf_tree *tree, const char *key, uint64_t hours) {
    uint64_t left;
    OK(farleaf_time_to_live(tree, T(key), &left));
    return left > (hours - 1) * HOUR_MS && left <= hours * HOUR_MS + 1;
}

void test_expiry(farleaf_client *, farleaf_tree *tree) {
    uint64_t left;
    CHECK(farleaf_time_to_live(tree, T("k"), &left) == FARLEAF_NOT_FOUND);
    CHECK(farleaf_expire(tree, T("k"), 1) == FARLEAF_NOT_FOUND);
    CHECK(farleaf_persist(tree, T("k")) == FARLEAF_NOT_FOUND);
    OK(farleaf_put_expiring(tree, T("k"), T("v"), 2 * HOUR_MS));
    CHECK(has_hours_left(tree, "k", 2));
    OK(farleaf_persist(tree, T("k")));
    CHECK(farleaf_time_to_live(tree, T("k"), &left) == FARLEAF_OK && left == FARLEAF_FOREVER);
    INVALID(farleaf_expire(tree, T("k"), FARLEAF_FOREVER), "100 years");
    OK(farleaf_expire(tree, T("k"), 1));
    usleep(5000);
    CHECK(holds(tree, "k", NULL));

    farleaf_slice me = T("me");
    farleaf_bytes owner;
    OK(farleaf_compare_and_swap_expiring(tree, T("lease"), NULL, me, HOUR_MS, NULL));
    CHECK(farleaf_compare_and_swap_expiring(tree, T("lease"), NULL, T("you"), HOUR_MS, &owner) ==
          FARLEAF_MISMATCH);
    CHECK(equal(owner.data, owner.len, "me"));
    farleaf_bytes_free(&owner);
    OK(farleaf_compare_and_swap_expiring(tree, T("lease"), &me, me, 3 * HOUR_MS, NULL));
    CHECK(has_hours_left(tree, "lease", 3));
}

struct plan {
    farleaf_tree *tree, *other;
    int runs;
    farleaf_status result;
};

// Moves "from" to the other tree. Its first run is upset by a write from outside.
static farleaf_status move(farleaf_transaction *tx, void *context) {
    struct plan *plan = context;
    farleaf_slice keys[] = {T("from"), T("none")};
    farleaf_bytes values[COUNT(keys)], after;
    OK(farleaf_transaction_get_many(tx, plan->tree, keys, COUNT(keys), values));
    CHECK(!values[1].data);
    if (plan->runs++ == 0) OK(farleaf_put(plan->tree, T("from"), T("new")));
    farleaf_slice value = {values[0].data, values[0].len};
    OK(farleaf_transaction_put(tx, plan->other, T("to"), value));
    OK(farleaf_transaction_put_expiring(tx, plan->other, T("note"), value, 2 * HOUR_MS));
    OK(farleaf_transaction_delete(tx, plan->tree, T("from")));
    CHECK(farleaf_transaction_get(tx, plan->tree, T("from"), &after) == FARLEAF_NOT_FOUND);
    farleaf_bytes_free(&values[0]);
    return plan->result;
}

static farleaf_status put_too_many(farleaf_transaction *tx, void *tree) {
    farleaf_status status = FARLEAF_OK;
    for (int key = 0; key < 2000 && status == FARLEAF_OK; key++) {
        status = farleaf_transaction_put(tx, tree, (farleaf_slice){&key, sizeof key}, T("v"));
    }
    return status;
}

void test_transactions(farleaf_client *client, farleaf_tree *tree) {
    struct plan plan = {.tree = tree, .result = -7};
    OK(farleaf_open_tree(client, "other", &plan.other));
    OK(farleaf_put(tree, T("from"), T("old")));
    FAILS(farleaf_transact(client, move, &plan), -7, "returned -7");
    CHECK(plan.runs == 2 && holds(tree, "from", "new") && holds(plan.other, "to", NULL));

    plan.runs = 0;
    plan.result = FARLEAF_OK;
    OK(farleaf_put(tree, T("from"), T("old")));
    OK(farleaf_transact(client, move, &plan));
    CHECK(plan.runs == 2 && holds(tree, "from", NULL) && holds(plan.other, "to", "new"));
    CHECK(has_hours_left(plan.other, "note", 2));
    farleaf_tree_free(plan.other);

    uint64_t count;
    INVALID(farleaf_transact(client, put_too_many, tree), "1024");
    CHECK(farleaf_count_range(tree, NULL, NULL, &count) == FARLEAF_OK && count == 0);
}

void test_catalog(farleaf_client *client, farleaf_tree *tree) {
    farleaf_tree *found = tree, *doomed;
    farleaf_scan *scan;
    FAILS(farleaf_find_tree(client, "doomed", &found), FARLEAF_NOT_FOUND, "no such tree");
    CHECK(!found && farleaf_drop_tree(client, "doomed") == FARLEAF_NOT_FOUND);
    OK(farleaf_open_tree(client, "doomed", &doomed));
    OK(farleaf_put(doomed, T("k"), T("v")));
    OK(farleaf_find_tree(client, "doomed", &found));
    CHECK(holds(found, "k", "v"));
    OK(farleaf_scan_prefix(found, T(""), 0, FARLEAF_NO_LIMIT, &scan));
    farleaf_tree_free(found);

    OK(farleaf_drop_tree(client, "doomed"));
    FAILS(farleaf_put(doomed, T("k"), T("v")), FARLEAF_TREE_DROPPED, "doomed");
    // A scan that has failed never seems to have ended.
    CHECK(farleaf_scan_next(scan, NULL, NULL) == FARLEAF_TREE_DROPPED);
    CHECK(farleaf_scan_next(scan, NULL, NULL) == FARLEAF_TREE_DROPPED);
    farleaf_scan_free(scan);
    farleaf_tree_free(doomed);
}

static farleaf_status load(farleaf_client *client, const char *value, bool replace) {
    farleaf_loader *loader;
    OK(farleaf_loader_new(client, "loaded", &loader));
    OK(farleaf_loader_push(loader, T("b"), T(value)));
    INVALID(farleaf_loader_push(loader, T("a"), T(value)), "out of order");
    OK(farleaf_loader_push(loader, T("c"), T(value)));
    farleaf_status status = farleaf_loader_finish(loader, replace, NULL);
    INVALID(farleaf_loader_push(loader, T("d"), T(value)), "has ended");
    farleaf_loader_free(loader);
    return status;
}

void test_bulk_load(farleaf_client *client, farleaf_tree *tree) {
    farleaf_loader *loader;
    OK(farleaf_loader_new(client, "loaded", &loader));
    OK(farleaf_loader_push(loader, T("a"), T("abandoned")));
    farleaf_loader_free(loader);
    CHECK(farleaf_find_tree(client, "loaded", &tree) == FARLEAF_NOT_FOUND);

    OK(load(client, "first", false));
    CHECK(load(client, "second", false) == FARLEAF_TREE_EXISTS);
    OK(load(client, "third", true));
    OK(farleaf_find_tree(client, "loaded", &tree));
    CHECK(holds(tree, "a", NULL) && holds(tree, "c", "third"));
    farleaf_tree_free(tree);

    OK(farleaf_loader_new(client, "loaded", &loader));
    OK(farleaf_loader_finish(loader, true, &tree));
    CHECK(holds(tree, "c", NULL));
    farleaf_loader_free(loader);
    farleaf_tree_free(tree);
}
