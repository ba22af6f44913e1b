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
