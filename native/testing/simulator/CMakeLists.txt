read_sources(sources native/testing/simulator/sources.txt)

add_executable(vmfork-simulator ${sources})
# It is optimised in every build type, because tests have it sweep gigabytes.
target_compile_options(vmfork-simulator PRIVATE -O2 -ftree-vectorize)
target_link_options(vmfork-simulator PRIVATE -pthread)
target_link_libraries(vmfork-simulator PRIVATE sanitizers)
