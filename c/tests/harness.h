// What the tests share. Each runs against servers that it starts on loopback.

#include <farleaf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define CHECK(holds) check(holds, #holds, __FILE__, __LINE__)
#define OK(call) CHECK((call) == FARLEAF_OK)
// The call gives this status, and a message that has these words.
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(farleaf_message(), words))
#define INVALID(call, words) FAILS(call, FARLEAF_INVALID_ARGUMENT, words)
#define T(text) farleaf_text(text)
#define COUNT(array) (sizeof(array) / sizeof *(array))

void check(bool holds, const char *what, const char *file, int line);

struct server {
    pid_t pid;
    char url[128];
};

// `flag` and `value` may be NULL.
struct server start_server(const char *size, const char *flag, const char *value);
void kill_server(struct server server);

bool equal(const void *data, size_t len, const char *text);
// Whether the key has this value, or is absent if that is NULL.
bool holds(farleaf_tree *tree, const char *key, const char *value);

// Each of these gets an empty tree called "t", once on shm and once on tcp.
typedef void tree_test(farleaf_client *client, farleaf_tree *tree);
tree_test test_one_key, test_own_buffer, test_compare_and_swap, test_batches, test_scans,
    test_ranges, test_expiry, test_transactions, test_catalog, test_bulk_load, test_null_pointers,
    test_bad_lengths, test_threads, test_fork;

void test_settings(void), test_closed_client(void), test_full_pool(void), test_lost_server(void),
    test_calls_at_exit(void);
