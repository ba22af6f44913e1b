# It stands where Firecracker would. It is static and unsanitised, because one test starts it 1000 times.
add_executable(vmfork-test-guest support/guest-main.cpp)
target_compile_options(vmfork-test-guest PRIVATE -O1)
target_link_options(vmfork-test-guest PRIVATE -static -pthread)

file(GLOB tests CONFIGURE_DEPENDS *.test.cpp)
add_executable(vmfork-tests ${tests} support/bytes.cpp support/layers.cpp support/guests.cpp
  ${PROJECT_SOURCE_DIR}/native/agent/wire.cpp ${PROJECT_SOURCE_DIR}/native/agent/system.cpp)
target_link_libraries(vmfork-tests PRIVATE vmfork-disk-core GTest::gtest_main)
add_dependencies(vmfork-tests vmfork-test-guest)
# Optimising GoogleTest's macros takes longer than running them.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)

# With these scripts/sanitize.sh proves that the sanitizers are on.
add_executable(vmfork-planted-faults EXCLUDE_FROM_ALL support/planted-faults.cpp)
target_link_libraries(vmfork-planted-faults PRIVATE vmfork-core)

add_library(sanitizer-options OBJECT support/sanitizer-options.cpp)
target_compile_definitions(sanitizer-options PRIVATE VMFORK_REPORTS="'${PROJECT_BINARY_DIR}/reports/report'")
if(VMFORK_SANITIZE)
  foreach(program vmfork-tests vmfork-planted-faults vmfork-simulator vmfork-agent vmfork-disks)
    target_link_libraries(${program} PRIVATE sanitizer-options)
  endforeach()
endif()

add_test(NAME native COMMAND vmfork-tests)
