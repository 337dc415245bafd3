// Runs the tests. Its argument is the path of memory-server.

#include "harness.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *server_program;

void check(bool holds, const char *what, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: %s\nthe last message: %s\n", file, line, what, farleaf_message());
        _exit(1);
    }
}

struct server start_server(const char *size, const char *flag, const char *value) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    struct server server = {.pid = fork()};
    CHECK(server.pid >= 0);
    if (server.pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        execl(server_program, "memory-server", "--listen", "127.0.0.1:0", "--fabric", "shm,tcp",
              "--lease", "10m", "--size", size, flag, value, (char *)NULL);
        _exit(127);
    }
    close(ends[1]);
    FILE *output = fdopen(ends[0], "r");
    CHECK(fscanf(output, "ready %100s", server.url) == 1);
    fclose(output);
    return server;
}

void kill_server(struct server server) {
    CHECK(kill(server.pid, SIGKILL) == 0 && waitpid(server.pid, NULL, 0) == server.pid);
}

bool equal(const void *data, size_t len, const char *text) {
    return data && len == strlen(text) && memcmp(data, text, len) == 0;
}

bool holds(farleaf_tree *tree, const char *key, const char *value) {
    farleaf_bytes found;
    farleaf_status status = farleaf_get(tree, T(key), &found);
    bool is_right = value ? status == FARLEAF_OK && equal(found.data, found.len, value)
                          : status == FARLEAF_NOT_FOUND && !found.data;
    farleaf_bytes_free(&found);
    return is_right;
}

static void run_on(const char *fabric) {
    static tree_test *const tests[] = {
        test_one_key,       test_own_buffer,  test_compare_and_swap, test_batches, test_scans,
        test_ranges,        test_expiry,      test_transactions,     test_catalog, test_bulk_load,
        test_null_pointers, test_bad_lengths, test_threads,          test_fork,
    };
    struct server server = start_server("128MiB", NULL, NULL);
    strcat(strcat(server.url, "?fabric="), fabric);
    farleaf_options *options;
    farleaf_client *client;
    OK(farleaf_options_new(&options));
    OK(farleaf_options_set_timeout(options, 60000));
    OK(farleaf_connect(server.url, options, &client));
    farleaf_options_free(options);
    for (size_t at = 0; at < COUNT(tests); at++) {
        farleaf_tree *tree;
        OK(farleaf_open_tree(client, "t", &tree));
        tests[at](client, tree);
        farleaf_tree_free(tree);
        OK(farleaf_drop_tree(client, "t"));
    }
    OK(farleaf_close(client));
    kill_server(server);
    printf("%zu tests passed on %s\n", COUNT(tests), fabric);
}

int main(int argc, char **argv) {
    static void (*const tests[])(void) = {test_settings, test_closed_client, test_full_pool,
                                          test_lost_server, test_calls_at_exit};
    CHECK(argc == 2);
    server_program = argv[1];
    setvbuf(stdout, NULL, _IONBF, 0);
    run_on("shm");
    run_on("tcp");
    for (size_t at = 0; at < COUNT(tests); at++) tests[at]();
    return 0;
}
