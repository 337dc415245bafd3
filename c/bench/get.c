// Times gets, as get.rs does from Rust. That file says how the two are run.

#include <farleaf.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { VALUE_BYTES = 100 };

static uint64_t mix(uint64_t number) {
    number = (number ^ number >> 30) * 0xbf58476d1ce4e5b9;
    number = (number ^ number >> 27) * 0x94d049bb133111eb;
    return number ^ number >> 31;
}

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void require(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s: %s\n", what, farleaf_message());
        exit(1);
    }
}

int main(int argc, char **argv) {
    farleaf_client *client;
    farleaf_tree *tree;
    require(argc == 4, "usage: get URL TREE KEYS");
    require(farleaf_connect(argv[1], NULL, &client) == FARLEAF_OK, "cannot connect");
    require(farleaf_open_tree(client, argv[2], &tree) == FARLEAF_OK, "cannot open the tree");

    uint64_t keys = strtoull(argv[3], NULL, 10), drawn = 0, count;
    char call[8];
    while (scanf("%7s %" SCNu64, call, &count) == 2) {
        bool is_into = strcmp(call, "into") == 0;
        uint64_t began = now_ns();
        while (count--) {
            uint64_t word = mix(mix(++drawn) % keys), words[] = {word, word, word};
            farleaf_slice key = {words, sizeof words};
            bool is_right;
            if (is_into) {
                char buffer[VALUE_BYTES];
                size_t len;
                is_right = farleaf_get_into(tree, key, buffer, sizeof buffer, &len) == FARLEAF_OK &&
                           len == VALUE_BYTES && memcmp(buffer, &word, 8) == 0;
            } else {
                farleaf_bytes value;
                is_right = farleaf_get(tree, key, &value) == FARLEAF_OK &&
                           value.len == VALUE_BYTES && memcmp(value.data, &word, 8) == 0;
                farleaf_bytes_free(&value);
            }
            require(is_right, "a get gave the wrong value");
        }
        printf("%" PRIu64 "\n", now_ns() - began);
        fflush(stdout);
    }
    farleaf_tree_free(tree);
    return farleaf_close(client);
}
