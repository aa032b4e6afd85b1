// Preloaded into `rocewell serve`, it has the supervisor start the program that DATAPLANE_WRAPPER names in place of
// the dataplane. `valgrind --trace-children` cannot follow the supervisor, which executes /proc/self/exe.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    __typeof__(posix_spawnp) *spawn = dlsym(RTLD_NEXT, "posix_spawnp");
    const char *wrapper = getenv("DATAPLANE_WRAPPER");
    if (wrapper && arguments[0] && arguments[1] && strcmp(arguments[1], "dataplane") == 0) file = wrapper;
    return spawn(pid, file, actions, attributes, arguments, environment);
}
