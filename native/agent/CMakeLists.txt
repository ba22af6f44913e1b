read_sources(sources native/agent/sources.txt)

add_executable(vmfork-agent ${sources})
# Sanitizers need dynamic linking, so such a build serves only as a host process.
if(VMFORK_SANITIZE)
  target_link_libraries(vmfork-agent PRIVATE sanitizers)
else()
  target_link_options(vmfork-agent PRIVATE -static)
endif()
