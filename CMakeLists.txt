cmake_minimum_required(VERSION 3.20)
project(vmfork CXX ASM)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Werror)
include_directories(native)

# Reads a list of sources that binding.gyp reads too. Its paths are relative to the package.
function(read_sources variable list)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${list})
  file(STRINGS ${PROJECT_SOURCE_DIR}/${list} paths)
  list(TRANSFORM paths PREPEND ${PROJECT_SOURCE_DIR}/)
  set(${variable} ${paths} PARENT_SCOPE)
endfunction()

# Targets that link `sanitizers` are built with those named here, such as "address,undefined" or "thread".
set(VMFORK_SANITIZE "" CACHE STRING "The value for -fsanitize")
add_library(sanitizers INTERFACE)
if(VMFORK_SANITIZE)
  target_compile_options(sanitizers INTERFACE -fsanitize=${VMFORK_SANITIZE} -fno-sanitize-recover=all -g -O1)
  target_link_options(sanitizers INTERFACE -fsanitize=${VMFORK_SANITIZE})
endif()

# Everything lands in one directory, which VMFORK_NATIVE_DIR can then name.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(vmfork-launch native/launcher/main.cpp)

add_subdirectory(native/probe)
add_subdirectory(native/simulator)
add_subdirectory(native/agent)
