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
  # -g1 gives reports their lines. g++ documents false uninitialised-value warnings under sanitizers.
  add_compile_options(-g1 -O1)
  target_compile_options(sanitizers INTERFACE
    -fsanitize=${VMFORK_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -Wno-maybe-uninitialized)
  target_compile_definitions(sanitizers INTERFACE _GLIBCXX_ASSERTIONS)
  target_link_options(sanitizers INTERFACE -fsanitize=${VMFORK_SANITIZE})
endif()

# Everything lands in one directory, which VMFORK_NATIVE_DIR can then name.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_package(Threads REQUIRED)
read_sources(core_sources native/sources.txt)
set(binding_sources ${core_sources})
list(FILTER core_sources EXCLUDE REGEX "/native/binding/[^/]+$")
list(REMOVE_ITEM binding_sources ${core_sources})

# The addon without Node.
add_library(vmfork-core STATIC ${core_sources})
set_target_properties(vmfork-core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_link_libraries(vmfork-core PUBLIC sanitizers Threads::Threads)

# cmake-js sets this to the headers of Node and node-addon-api.
if(CMAKE_JS_INC)
  add_library(vmfork MODULE ${binding_sources})
  set_target_properties(vmfork PROPERTIES
    PREFIX "" SUFFIX .node CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_include_directories(vmfork SYSTEM PRIVATE ${CMAKE_JS_INC})
  target_compile_definitions(vmfork PRIVATE
    NAPI_VERSION=8 NODE_ADDON_API_CPP_EXCEPTIONS NODE_ADDON_API_CPP_EXCEPTIONS_ALL
    NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS)
  # A worker that ends would otherwise unload the code from under thread-local destructors.
  target_link_options(vmfork PRIVATE LINKER:-z,nodelete)
  target_link_libraries(vmfork PRIVATE vmfork-core)
  # Node exports its own copies of standard templates. TSan cannot see those count references, and reports races.
  if(VMFORK_SANITIZE)
    target_link_options(vmfork PRIVATE LINKER:-Bsymbolic-functions)
  endif()
endif()

add_executable(vmfork-launch native/launcher/main.cpp)
target_link_options(vmfork-launch PRIVATE -static)

# The disk server without its main function, which the native tests link too.
read_sources(disk_sources native/disks/sources.txt)
list(REMOVE_ITEM disk_sources ${core_sources} ${PROJECT_SOURCE_DIR}/native/disks/main.cpp)
add_library(vmfork-disk-core STATIC ${disk_sources})
target_link_libraries(vmfork-disk-core PUBLIC vmfork-core)
add_executable(vmfork-disks native/disks/main.cpp)
target_link_libraries(vmfork-disks PRIVATE vmfork-disk-core)

add_subdirectory(native/testing/probe)
add_subdirectory(native/testing/simulator)
add_subdirectory(native/agent)

# Optimising instrumented code takes longer than the tests spend in these.
foreach(target vmfork vmfork-simulator vmfork-agent)
  if(VMFORK_SANITIZE AND TARGET ${target})
    target_compile_options(${target} PRIVATE -O0)
  endif()
endforeach()

# Most of a file's compile time goes into the standard headers, so an instrumented build reads them once for many.
foreach(target vmfork vmfork-core vmfork-disk-core)
  if(VMFORK_SANITIZE AND TARGET ${target})
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 32)
  endif()
endforeach()

# The published package has no tests.
find_package(GTest QUIET)
if(GTest_FOUND AND EXISTS ${PROJECT_SOURCE_DIR}/test/native/CMakeLists.txt)
  enable_testing()
  add_subdirectory(test/native)
endif()
