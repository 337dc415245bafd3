// Threads, forks, settings, and servers that fill up or go away.

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

enum { THREADS = 4, INCREMENTS = 200 };

static void *count_up(void *tree) {
    CHECK(strcmp(farleaf_message(), "") == 0);
    for (int done = 0; done < INCREMENTS; done++) OK(farleaf_increment(tree, T("n"), 1, NULL));
    // This leaves the thread a buffer and a message, which its end must free.
    char buffer[64];
    size_t len;
    OK(farleaf_get_into(tree, T("n"), buffer, sizeof buffer, &len));
    INVALID(farleaf_put(tree, T(NULL), T("")), "null");
    return NULL;
}

void test_threads(farleaf_client *, farleaf_tree *tree) {
    pthread_t threads[THREADS];
    int64_t sum;
    CHECK(holds(tree, "n", NULL));
    for (int at = 0; at < THREADS; at++) CHECK(!pthread_create(&threads[at], NULL, count_up, tree));
    for (int at = 0; at < THREADS; at++) CHECK(!pthread_join(threads[at], NULL));
    CHECK(strstr(farleaf_message(), "no such key"));
    CHECK(farleaf_increment(tree, T("n"), 0, &sum) == FARLEAF_OK && sum == THREADS * INCREMENTS);
}

void test_fork(farleaf_client *client, farleaf_tree *tree) {
    OK(farleaf_put(tree, T("parent"), T("1")));
    // The sanitizer's allocator is not safe to fork while the library's threads are in it.
    usleep(300000);
    pid_t child = fork();
    if (child == 0) {
        alarm(120);
        CHECK(holds(tree, "parent", "1"));
        OK(farleaf_put(tree, T("child"), T("2")));
        _exit(farleaf_close(client));
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(holds(tree, "child", "2"));
}

void test_settings(void) {
    char path[] = "/tmp/farleaf-secret-XXXXXX";
    int file = mkstemp(path);
    CHECK(write(file, "open sesame", 11) == 11 && close(file) == 0);
    struct server server = start_server("16MiB", "--secret-file", path);
    farleaf_options *options;
    farleaf_client *client;

    INVALID(farleaf_connect("no URL", NULL, &client), "no URL");
    FAILS(farleaf_connect(server.url, NULL, &client), FARLEAF_REFUSED, "secret");
    OK(farleaf_options_new(&options));
    OK(farleaf_options_set_secret_file(options, path));
    OK(farleaf_options_set_cache_bytes(options, 1 << 20));
    OK(farleaf_options_set_rdma(options, NULL, -1, -1));
    OK(farleaf_connect(server.url, options, &client));
    OK(farleaf_close(client));
    unlink(path);
    OK(farleaf_options_set_secret(options, T("open sesame")));
    OK(farleaf_connect(server.url, options, &client));
    OK(farleaf_close(client));

    INVALID(farleaf_options_set_rdma(options, "mlx5_0", 256, 0), "the port cannot be 256");
    INVALID(farleaf_options_set_rdma(options, "mlx5_0", 1, -2), "the GID index cannot be -2");
    INVALID(farleaf_options_set_secret_file(options, NULL), "null");
    OK(farleaf_options_set_connections(options, 65));
    INVALID(farleaf_connect(server.url, options, &client), "not 65");
    OK(farleaf_options_set_timeout(options, UINT64_MAX));
    INVALID(farleaf_connect(server.url, options, &client), "timeout");
    farleaf_options_free(options);
    kill_server(server);
}

void test_closed_client(void) {
    struct server server = start_server("16MiB", NULL, NULL);
    farleaf_client *client;
    farleaf_tree *tree;
    farleaf_scan *scan;
    farleaf_loader *loader;
    farleaf_bytes value;
    OK(farleaf_connect(server.url, NULL, &client));
    OK(farleaf_open_tree(client, "t", &tree));
    OK(farleaf_put(tree, T("k"), T("v")));
    OK(farleaf_scan_prefix(tree, T(""), 0, FARLEAF_NO_LIMIT, &scan));
    OK(farleaf_loader_new(client, "loaded", &loader));
    OK(farleaf_close(client));

    INVALID(farleaf_get(tree, T("k"), &value), "closed");
    INVALID(farleaf_put(tree, T("k"), T("v")), "closed");
    INVALID(farleaf_scan_next(scan, NULL, NULL), "closed");
    INVALID(farleaf_loader_push(loader, T("k"), T("v")), "closed");
    farleaf_tree_free(tree);
    farleaf_scan_free(scan);
    farleaf_loader_free(loader);
    kill_server(server);
}

void test_full_pool(void) {
    static const char big[100000];
    struct server server = start_server("4MiB", NULL, NULL);
    farleaf_client *client;
    farleaf_tree *tree;
    farleaf_status status = FARLEAF_OK;
    OK(farleaf_connect(server.url, NULL, &client));
    OK(farleaf_open_tree(client, "t", &tree));
    for (char key = 0; key < 100 && status == FARLEAF_OK; key++) {
        status = farleaf_put(tree, (farleaf_slice){&key, 1}, (farleaf_slice){big, sizeof big});
    }
    FAILS(status, FARLEAF_POOL_FULL, "the pool is full");
    farleaf_tree_free(tree);
    OK(farleaf_close(client));
    kill_server(server);
}

// A C program does not ignore SIGPIPE, as Rust's and Python's do.
void test_lost_server(void) {
    struct server server = start_server("16MiB", NULL, NULL);
    farleaf_options *options;
    farleaf_client *client;
    farleaf_tree *tree;
    farleaf_bytes value;
    OK(farleaf_options_new(&options));
    OK(farleaf_options_set_timeout(options, 1500));
    OK(farleaf_connect(strcat(server.url, "?fabric=tcp"), options, &client));
    OK(farleaf_open_tree(client, "t", &tree));
    kill_server(server);
    FAILS(farleaf_get(tree, T("k"), &value), FARLEAF_UNAVAILABLE, "node 0");
    farleaf_tree_free(tree);
    OK(farleaf_close(client));
    farleaf_options_free(options);
}

static struct {
    struct server server;
    farleaf_client *client;
    farleaf_tree *tree;
} left_open;

// As a C++ program's static destructors do, this runs after the thread's own storage has gone.
static void use_at_exit(void) {
    char buffer[8];
    size_t len;
    OK(farleaf_put(left_open.tree, T("k"), T("late")));
    OK(farleaf_get_into(left_open.tree, T("k"), buffer, sizeof buffer, &len));
    CHECK(equal(buffer, len, "late"));
    CHECK(farleaf_delete(left_open.tree, T("none")) == FARLEAF_NOT_FOUND && *farleaf_message());
    farleaf_tree_free(left_open.tree);
    OK(farleaf_close(left_open.client));
    kill_server(left_open.server);
    puts("the tests of failures passed");
}

void test_calls_at_exit(void) {
    left_open.server = start_server("16MiB", NULL, NULL);
    OK(farleaf_connect(left_open.server.url, NULL, &left_open.client));
    OK(farleaf_open_tree(left_open.client, "t", &left_open.tree));
    CHECK(atexit(use_at_exit) == 0);
}
