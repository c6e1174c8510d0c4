/* What the kernel charges for a sandbox's namespaces and a read-only root, and nothing else. The
 * benchmark measures start-up against it. It checks no path, and has no filter or limit. */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static char stack[64 << 10] __attribute__((aligned(16)));
static char uid_map[32], gid_map[32];

static void need(long result, const char *step) {
    if (result < 0) err(125, "%s", step);
}

static void set(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    need(file && fputs(text, file) >= 0 ? fclose(file) : -1, path);
}

static void mount_at(const char *dir, const char *source, const char *type, unsigned long flags) {
    need(mkdir(dir, 0755), dir);
    need(mount(source, dir, type, flags, NULL), dir);
}

static int enter(void *command) {
    const unsigned long inert = MS_NOSUID | MS_NODEV;
    const char *links[][2] = {{"usr/bin", "bin"}, {"usr/lib", "lib"}, {"usr/lib64", "lib64"}};
    char **words = command;

    set("/proc/self/setgroups", "deny");
    set("/proc/self/uid_map", uid_map);
    set("/proc/self/gid_map", gid_map);
    need(mount("root", "/tmp", "tmpfs", inert, NULL), "root");
    need(chdir("/tmp"), "root");
    mount_at("usr", "/usr", NULL, MS_BIND | MS_REC);
    need(mount(NULL, "usr", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), "seal usr");
    mount_at("proc", "proc", "proc", inert | MS_NOEXEC);
    mount_at("tmp", "tmp", "tmpfs", inert | MS_NOEXEC);
    for (int at = 0; at < 3; at++) need(symlink(links[at][0], links[at][1]), links[at][1]);
    need(syscall(SYS_pivot_root, ".", "."), "pivot");
    need(umount2(".", MNT_DETACH), "detach");
    execv(words[0], words);
    err(127, "%s", words[0]);
}

int main(int count, char **words) {
    const int namespaces = CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC |
                           CLONE_NEWUTS | CLONE_NEWCGROUP;
    int status;

    if (count < 2) errx(125, "usage: floor PROGRAM [ARG]...");
    snprintf(uid_map, sizeof uid_map, "1000 %u 1", getuid());
    snprintf(gid_map, sizeof gid_map, "1000 %u 1", getgid());
    need(clone(enter, stack + sizeof stack, namespaces | SIGCHLD, words + 1), "clone");
    need(wait(&status), "wait");
    return status != 0;
}
