// Farleaf: an ordered key-value index that lives in other machines' memory.
//
// - A call returns a farleaf_status, and farleaf_message says why it was not FARLEAF_OK.
// - A pointer may be NULL only where its function says so. Elsewhere NULL is an error.
// - Results go to the last arguments. A call that fails leaves them NULL, absent or zero, unless it
//   says otherwise, so they can always be freed. What they held before is not freed.
// - No call waits without a deadline, and none may be made in a signal handler.
//
// cbindgen makes this file from the library's source. To change it, run `make header` there.

#ifndef FARLEAF_H
#define FARLEAF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The limit of a scan that has none.
#define FARLEAF_NO_LIMIT SIZE_MAX
// The time to live of a key that does not expire.
#define FARLEAF_FOREVER UINT64_MAX

// The longest key. A prefix, or an end of a range, may be one byte longer.
#define FARLEAF_MAX_KEY_BYTES 512

// The longest value.
#define FARLEAF_MAX_VALUE_BYTES 1048576

// The most keys in one batch.
#define FARLEAF_MAX_BATCH_KEYS 1048576

// A flag that makes a scan go from its greatest key down.
#define FARLEAF_REVERSE 1

// A flag that makes a scan give every value as empty, and so fetch no long ones.
#define FARLEAF_KEYS_ONLY 2

// A connection to a cluster. A process needs only one. Threads may share it, and so may a forked
// child, which connects for itself on first use.
typedef struct farleaf_client farleaf_client;

// Builds a tree with full leaves from entries in ascending order of key, for one thread at a time.
typedef struct farleaf_loader farleaf_loader;

// The settings for farleaf_connect, which checks them.
typedef struct farleaf_options farleaf_options;

// Entries in order of key, for one thread at a time. It streams in bounded memory, and is no
// snapshot: it gives each key at most once, and every key that is there throughout.
typedef struct farleaf_scan farleaf_scan;

// The reads and writes of one call of a transaction's body. It lasts until that returns, and is
// for one thread at a time. It may use any trees of its client, and a get sees its own writes.
typedef struct farleaf_transaction farleaf_transaction;

// An ordered map from bytes to bytes. Threads may share it. Each call on one key is linearizable.
typedef struct farleaf_tree farleaf_tree;

// Borrowed bytes. The library keeps none after a call. `data` may be NULL if `len` is 0.
typedef struct {
    const void *data;
    size_t len;
} farleaf_slice;

// A string that ends in a nul.
typedef const char *farleaf_string;

// Bytes that the caller owns, and must pass unchanged to farleaf_bytes_free.
//
// `data` is NULL for a value that is absent, and never for one that is empty. No nul is added.
typedef struct {
    uint8_t *data;
    size_t len;
} farleaf_bytes;

// FARLEAF_OK, or why a call did not do what was asked. Later releases may add codes below 1000.
//
// A write that fails was certainly not applied, unless its status is FARLEAF_OUTCOME_UNKNOWN or
// FARLEAF_INTERNAL.
typedef int farleaf_status;

// A key and its value.
typedef struct {
    farleaf_slice key;
    farleaf_slice value;
} farleaf_entry;

// A transaction's body. It must return: no C++ exception or longjmp may leave it.
typedef farleaf_status (*farleaf_body)(farleaf_transaction *tx, void *context);

// The call succeeded.
#define FARLEAF_OK 0

// There is no such key or tree.
#define FARLEAF_NOT_FOUND 1

// The scan has no more entries.
#define FARLEAF_END 2

// The key does not have the value that a compare-and-swap expected.
#define FARLEAF_MISMATCH 3

// The value does not fit in the caller's buffer.
#define FARLEAF_BUFFER_TOO_SMALL 4

// A pointer is null, an argument is wrong or passes a limit, or the client has been closed.
#define FARLEAF_INVALID_ARGUMENT 5

// A bulk load would replace a tree, and was not told to.
#define FARLEAF_TREE_EXISTS 6

// The tree has been dropped or replaced. Open it again.
#define FARLEAF_TREE_DROPPED 7

// A server turned the client or the call away. The message has the cause and the cure.
#define FARLEAF_REFUSED 8

// A server could not be reached within the timeout. Try again.
#define FARLEAF_UNAVAILABLE 9

// Other clients were in the way for the whole timeout. Try again.
#define FARLEAF_TIMEOUT 10

// Other writes kept getting in the way of a transaction. Try again.
#define FARLEAF_CONFLICT 11

// No server has room. Reads and deletes still work.
#define FARLEAF_POOL_FULL 12

// A write was sent and not acknowledged, or a call on many keys stopped part-way.
#define FARLEAF_OUTCOME_UNKNOWN 13

// The call needs memory that a server no longer has.
#define FARLEAF_DATA_LOST 14

// The pool is damaged.
#define FARLEAF_CORRUPT 15

// The library has a bug.
#define FARLEAF_INTERNAL 16

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last call that did not return FARLEAF_OK did not. It is never NULL.
//
// The library owns the text, which lasts until this thread's next call or its end.
const char *farleaf_message(void);

// The library's version, such as "0.1.0". The text lasts for ever.
const char *farleaf_version(void);

// The bytes of a C string, without its nul. For NULL it gives a slice that every call refuses.
farleaf_slice farleaf_text(farleaf_string text);

// Frees the bytes and marks them absent. It does nothing for NULL, or if they are absent.
void farleaf_bytes_free(farleaf_bytes *bytes);

// Makes the default settings. Free them with farleaf_options_free, as soon as they are used.
farleaf_status farleaf_options_new(farleaf_options **options);

// Frees the settings. It does nothing for NULL.
void farleaf_options_free(farleaf_options *options);

// How long a call goes on trying, from 1 ms to a day. The default is 5 seconds. Keep it above the
// servers' lease.
farleaf_status farleaf_options_set_timeout(farleaf_options *options, uint64_t ms);

// The most memory for the index cache. The default is 256 MiB.
farleaf_status farleaf_options_set_cache_bytes(farleaf_options *options, size_t bytes);

// How many sockets or queue pairs go to each server, from 1 to 64.
farleaf_status farleaf_options_set_connections(farleaf_options *options, size_t count);

// The cluster's secret, of up to 4,096 bytes.
farleaf_status farleaf_options_set_secret(farleaf_options *options, farleaf_slice secret);

// The file that holds the cluster's secret.
farleaf_status farleaf_options_set_secret_file(farleaf_options *options, farleaf_string path);

// The RDMA device, its port, and the entry of that port's GID table. NULL or -1 leaves one as it
// is, which by default is for the client to choose.
farleaf_status farleaf_options_set_rdma(farleaf_options *options,
                                        farleaf_string device,
                                        int32_t port,
                                        int32_t gid_index);

// Connects to `farleaf://host:port[,host:port...]` or `memcached://host:port[/cluster]`.
//
// `options` may be NULL, for the defaults. End the client with farleaf_close.
farleaf_status farleaf_connect(farleaf_string url,
                               const farleaf_options *options,
                               farleaf_client **client);

// Leaves the cluster and frees the client. It does nothing for NULL.
//
// The client's trees, scans and loaders fail from then on, and must still be freed. A process that
// exits without this call leaks the blocks that it had leased, until `farleaf gc` runs.
farleaf_status farleaf_close(farleaf_client *client);

// Opens a tree, and creates it if there is none of that name. Free it with farleaf_tree_free.
farleaf_status farleaf_open_tree(const farleaf_client *client,
                                 farleaf_string name,
                                 farleaf_tree **tree);

// As farleaf_open_tree, but returns FARLEAF_NOT_FOUND if there is no such tree.
farleaf_status farleaf_find_tree(const farleaf_client *client,
                                 farleaf_string name,
                                 farleaf_tree **tree);

// Removes a tree and its entries from the cluster, or returns FARLEAF_NOT_FOUND.
farleaf_status farleaf_drop_tree(const farleaf_client *client, farleaf_string name);

// Frees the handle, and leaves the tree in the cluster. It does nothing for NULL.
void farleaf_tree_free(farleaf_tree *tree);

// Gets a key's value, which the caller then owns, or returns FARLEAF_NOT_FOUND.
farleaf_status farleaf_get(const farleaf_tree *tree, farleaf_slice key, farleaf_bytes *value);

// Sets a key's value, and clears any time at which it was to expire.
farleaf_status farleaf_put(const farleaf_tree *tree, farleaf_slice key, farleaf_slice value);

// Removes a key, or returns FARLEAF_NOT_FOUND.
farleaf_status farleaf_delete(const farleaf_tree *tree, farleaf_slice key);

// Sets a key to `desired` if its value is `expected`. NULL means absent, on either side.
//
// If not, it returns FARLEAF_MISMATCH and sets `*found`, unless that is NULL, to the key's value,
// which the caller then owns.
farleaf_status farleaf_compare_and_swap(const farleaf_tree *tree,
                                        farleaf_slice key,
                                        const farleaf_slice *expected,
                                        const farleaf_slice *desired,
                                        farleaf_bytes *found);

// Adds to a counter, and sets `*sum` unless that is NULL. A missing key counts as 0.
farleaf_status farleaf_increment(const farleaf_tree *tree,
                                 farleaf_slice key,
                                 int64_t amount,
                                 int64_t *sum);

// Copies a key's value into the caller's `buffer`, and sets `*len` to its length.
//
// If that is over `capacity` it copies nothing, and returns FARLEAF_BUFFER_TOO_SMALL. `buffer` may
// be NULL if `capacity` is 0. On shared memory this call allocates nothing, as a rule.
farleaf_status farleaf_get_into(const farleaf_tree *tree,
                                farleaf_slice key,
                                void *buffer,
                                size_t capacity,
                                size_t *len);

// Gets `count` keys, which share their round trips. Together they are no snapshot.
//
// The caller owns each of the `values`. That of a missing key is absent, and the call succeeds.
// A `count` that is over the limit leaves them untouched.
farleaf_status farleaf_get_many(const farleaf_tree *tree,
                                const farleaf_slice *keys,
                                size_t count,
                                farleaf_bytes *values);

// As farleaf_get_many, within a transaction.
farleaf_status farleaf_transaction_get_many(farleaf_transaction *tx,
                                            const farleaf_tree *tree,
                                            const farleaf_slice *keys,
                                            size_t count,
                                            farleaf_bytes *values);

// Puts `count` entries, which share their round trips and are not one transaction.
//
// Of several with one key, the last wins. If any is unfit, none is written.
farleaf_status farleaf_put_many(const farleaf_tree *tree,
                                const farleaf_entry *entries,
                                size_t count);

// Deletes `count` keys, and sets `*deleted`, unless that is NULL, to how many were there.
farleaf_status farleaf_delete_many(const farleaf_tree *tree,
                                   const farleaf_slice *keys,
                                   size_t count,
                                   uint64_t *deleted);

// As farleaf_put, for a value that expires after `ttl_ms`, which may be up to 100 years.
farleaf_status farleaf_put_expiring(const farleaf_tree *tree,
                                    farleaf_slice key,
                                    farleaf_slice value,
                                    uint64_t ttl_ms);

// As farleaf_compare_and_swap, to a value that expires. This takes or renews a lease.
farleaf_status farleaf_compare_and_swap_expiring(const farleaf_tree *tree,
                                                 farleaf_slice key,
                                                 const farleaf_slice *expected,
                                                 farleaf_slice desired,
                                                 uint64_t ttl_ms,
                                                 farleaf_bytes *found);

// Makes a key expire after `ttl_ms`, or returns FARLEAF_NOT_FOUND.
farleaf_status farleaf_expire(const farleaf_tree *tree, farleaf_slice key, uint64_t ttl_ms);

// Makes a key last for ever, or returns FARLEAF_NOT_FOUND.
farleaf_status farleaf_persist(const farleaf_tree *tree, farleaf_slice key);

// Sets `*ttl_ms` to how long a key has left, or to FARLEAF_FOREVER, or returns FARLEAF_NOT_FOUND.
farleaf_status farleaf_time_to_live(const farleaf_tree *tree, farleaf_slice key, uint64_t *ttl_ms);

// Begins a scan of the keys from `start` to below `stop`, where NULL is an open end.
//
// It gives at most `limit` entries, which may be FARLEAF_NO_LIMIT. Free it with farleaf_scan_free.
farleaf_status farleaf_scan_range(const farleaf_tree *tree,
                                  const farleaf_slice *start,
                                  const farleaf_slice *stop,
                                  uint32_t flags,
                                  size_t limit,
                                  farleaf_scan **scan);

// As farleaf_scan_range, for the keys that start with `prefix`.
farleaf_status farleaf_scan_prefix(const farleaf_tree *tree,
                                   farleaf_slice prefix,
                                   uint32_t flags,
                                   size_t limit,
                                   farleaf_scan **scan);

// Gives the next entry, or returns FARLEAF_END. `key` or `value` may be NULL, if it is not wanted.
//
// The scan owns the bytes, which last until its next call.
farleaf_status farleaf_scan_next(farleaf_scan *scan, farleaf_slice *key, farleaf_slice *value);

// Frees a scan, which need not have ended. It does nothing for NULL.
void farleaf_scan_free(farleaf_scan *scan);

// Counts the keys that farleaf_scan_range would give. It fetches no long values.
farleaf_status farleaf_count_range(const farleaf_tree *tree,
                                   const farleaf_slice *start,
                                   const farleaf_slice *stop,
                                   uint64_t *count);

// Counts the keys that start with `prefix`.
farleaf_status farleaf_count_prefix(const farleaf_tree *tree,
                                    farleaf_slice prefix,
                                    uint64_t *count);

// Deletes the keys that farleaf_scan_range would give, and sets `*deleted` unless that is NULL.
// Each delete is atomic, and the whole is not.
farleaf_status farleaf_delete_range(const farleaf_tree *tree,
                                    const farleaf_slice *start,
                                    const farleaf_slice *stop,
                                    uint64_t *deleted);

// As farleaf_delete_range, for the keys that start with `prefix`.
farleaf_status farleaf_delete_prefix(const farleaf_tree *tree,
                                     farleaf_slice prefix,
                                     uint64_t *deleted);

// Calls `body`, and makes all its reads and writes take effect at one instant.
//
// If another write gets in between, `body` is called again, so it should have no other effects. If
// it returns anything but FARLEAF_OK nothing is written, and that is returned once the values that
// it read are known to have held together. Codes of your own should be negative, or 1000 or more.
farleaf_status farleaf_transact(const farleaf_client *client, farleaf_body body, void *context);

// As farleaf_get. The transaction commits only if the key has not changed by then.
farleaf_status farleaf_transaction_get(farleaf_transaction *tx,
                                       const farleaf_tree *tree,
                                       farleaf_slice key,
                                       farleaf_bytes *value);

// Sets a key's value when the transaction commits.
farleaf_status farleaf_transaction_put(farleaf_transaction *tx,
                                       const farleaf_tree *tree,
                                       farleaf_slice key,
                                       farleaf_slice value);

// As farleaf_transaction_put, for a value that expires `ttl_ms` after this call.
farleaf_status farleaf_transaction_put_expiring(farleaf_transaction *tx,
                                                const farleaf_tree *tree,
                                                farleaf_slice key,
                                                farleaf_slice value,
                                                uint64_t ttl_ms);

// Deletes a key, if it is there, when the transaction commits.
farleaf_status farleaf_transaction_delete(farleaf_transaction *tx,
                                          const farleaf_tree *tree,
                                          farleaf_slice key);

// Begins a bulk load, which nobody sees until it is finished. Free it with farleaf_loader_free.
farleaf_status farleaf_loader_new(const farleaf_client *client,
                                  farleaf_string name,
                                  farleaf_loader **loader);

// Adds an entry. After one that is out of order or too long, the load may go on.
farleaf_status farleaf_loader_push(farleaf_loader *loader, farleaf_slice key, farleaf_slice value);

// Makes the tree visible, and opens it unless `tree` is NULL.
//
// A tree of that name gives FARLEAF_TREE_EXISTS, unless `replace` has it dropped in the same step.
farleaf_status farleaf_loader_finish(farleaf_loader *loader, bool replace, farleaf_tree **tree);

// Frees a loader, and what it has built unless it was finished. It does nothing for NULL.
void farleaf_loader_free(farleaf_loader *loader);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FARLEAF_H */
