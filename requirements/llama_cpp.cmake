# Included in the build of llama-cpp-python, which then leaves out what the tests do not load: most of its time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
