cmake_minimum_required(VERSION 3.16)
project(farleaf_examples C CXX)

find_package(farleaf 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(orders orders.c)
target_link_libraries(orders PRIVATE farleaf::static)

add_executable(stock stock.cpp)
target_compile_features(stock PRIVATE cxx_std_17)
target_link_libraries(stock PRIVATE farleaf::farleaf Threads::Threads)
