// Handles that free themselves, threads that share a tree, and a transaction that may throw.
//
//     cmake -S . -B build && cmake --build build
//     build/stock farleaf://127.0.0.1:7600

#include <farleaf.h>

#include <exception>
#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

using Client = std::unique_ptr<farleaf_client, decltype(&farleaf_close)>;
using Tree = std::unique_ptr<farleaf_tree, decltype(&farleaf_tree_free)>;

void check(farleaf_status status) {
    if (status != FARLEAF_OK) throw std::runtime_error(farleaf_message());
}

farleaf_slice slice(std::string_view text) { return {text.data(), text.size()}; }

// An exception must not pass through the library, so it is carried around.
template <class Body> void transact(const Client &client, Body body) {
    constexpr farleaf_status threw = -1;
    struct Context {
        Body &body;
        std::exception_ptr thrown;
    } context{body, nullptr};
    auto run = [](farleaf_transaction *tx, void *pointer) noexcept -> farleaf_status {
        auto &context = *static_cast<Context *>(pointer);
        try {
            context.body(tx);
            return FARLEAF_OK;
        } catch (...) {
            context.thrown = std::current_exception();
            return threw;
        }
    };
    farleaf_status status = farleaf_transact(client.get(), run, &context);
    if (status == threw) std::rethrow_exception(context.thrown);
    check(status);
}

int read_count(farleaf_transaction *tx, const Tree &tree, std::string_view key) {
    farleaf_bytes value;
    check(farleaf_transaction_get(tx, tree.get(), slice(key), &value));
    std::unique_ptr<farleaf_bytes, decltype(&farleaf_bytes_free)> owner(&value, farleaf_bytes_free);
    return std::stoi(std::string(value.data, value.data + value.len));
}

struct SoldOut {};

// Sells pears one at a time until there are none, and says how many it sold.
int sell(const Client &client, const Tree &stock) {
    for (int sold = 0;; ++sold) {
        try {
            transact(client, [&](farleaf_transaction *tx) {
                int left = read_count(tx, stock, "pears");
                if (left == 0) throw SoldOut{};
                std::string fewer = std::to_string(left - 1);
                check(farleaf_transaction_put(tx, stock.get(), slice("pears"), slice(fewer)));
            });
        } catch (SoldOut) {
            return sold;
        }
    }
}

} // namespace

int main(int argc, char **argv) try {
    farleaf_client *connected;
    check(farleaf_connect(argc > 1 ? argv[1] : "farleaf://127.0.0.1:7600", nullptr, &connected));
    Client client(connected, farleaf_close);
    farleaf_tree *opened;
    check(farleaf_open_tree(client.get(), "stock", &opened));
    Tree stock(opened, farleaf_tree_free);

    check(farleaf_put(stock.get(), slice("pears"), slice("100")));
    std::vector<std::future<int>> sellers;
    for (int seller = 0; seller < 4; ++seller) {
        sellers.push_back(std::async(std::launch::async, [&] { return sell(client, stock); }));
    }
    int sold = 0;
    for (auto &seller : sellers) sold += seller.get();
    std::cout << "sold " << sold << " pears\n";
} catch (const std::exception &error) {
    std::cerr << "stock: " << error.what() << '\n';
    return 1;
}
