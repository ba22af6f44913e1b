if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

read_sources(sources native/testing/probe/sources.txt)
set(script ${CMAKE_CURRENT_SOURCE_DIR}/guest/link.ld)

add_executable(vmfork-probe ${sources})
# It is optimised in every build type: its stacks are small, and its speed is what benchmarks measure.
target_compile_options(vmfork-probe PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O2;-ftree-vectorize;-msse4.1;-ffreestanding;-fno-pie;-fno-stack-protector>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fcf-protection=none;-fno-asynchronous-unwind-tables;-fno-exceptions;-fno-rtti>")
target_link_options(vmfork-probe PRIVATE
  -nostdlib -static -no-pie LINKER:--build-id=none LINKER:-z,max-page-size=4096 LINKER:-T,${script})
set_target_properties(vmfork-probe PROPERTIES
  LINK_DEPENDS ${script}
  POSITION_INDEPENDENT_CODE OFF
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

read_sources(linux_sources native/testing/probe/linux/sources.txt)
add_executable(vmfork-probe-linux ${linux_sources})
target_compile_options(vmfork-probe-linux PRIVATE -O2 -ftree-vectorize -msse4.1)
target_link_options(vmfork-probe-linux PRIVATE -static)
