/* Stands between a program and glibc's allocator, and counts the calls. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

extern long allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

#define COUNTED(call) (allocations++, call)

void *malloc(size_t bytes) { return COUNTED(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t bytes) { return COUNTED(__libc_calloc(count, bytes)); }
void *realloc(void *old, size_t bytes) { return COUNTED(__libc_realloc(old, bytes)); }
void *memalign(size_t alignment, size_t bytes) { return COUNTED(__libc_memalign(alignment, bytes)); }
void *aligned_alloc(size_t alignment, size_t bytes) { return memalign(alignment, bytes); }
int posix_memalign(void **to, size_t alignment, size_t bytes) { return (*to = memalign(alignment, bytes)) ? 0 : ENOMEM; }
void free(void *old) { COUNTED(__libc_free(old)); }

void *mmap(void *start, size_t bytes, int protection, int flags, int file, off_t offset) {
    return COUNTED((void *)syscall(SYS_mmap, start, bytes, protection, flags, file, offset));
}
