# A project of its own, which uses an installed fpemu.
cmake_minimum_required(VERSION 3.24)
project(formats_only LANGUAGES CXX)

find_package(fpemu 0.1 REQUIRED)

add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE fpemu::formats)
