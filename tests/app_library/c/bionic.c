// Preloaded, this lets a 64-bit Android build of libcoretap.so run over glibc: it supplies the functions that glibc
// lacks, and those whose numbers or structures differ. It is not bionic, and shows nothing of Android's loader.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int getpagesize(void);

int *__errno(void)
{
	return &errno;
}

int __system_property_get(const char *name, char *value)
{
	return strlen(strcpy(value, strcmp(name, "ro.product.model") ? "" : "Stand-in"));
}

int __android_log_write(int priority, const char *tag, const char *text)
{
	return fprintf(stderr, "logcat %d %s: %s\n", priority, tag, text);
}

int __android_log_buf_write(int buffer, int priority, const char *tag, const char *text)
{
	(void)buffer;
	return __android_log_write(priority, tag, text);
}

// PAGE_BYTES in the environment stands in for a kernel with larger pages.
long sysconf(int name)
{
	enum { CLOCK_TICKS = 6, PAGE_BYTES = 39, PAGE_BYTES_TOO = 40 };
	if (name == PAGE_BYTES || name == PAGE_BYTES_TOO)
		return getenv("PAGE_BYTES") ? atol(getenv("PAGE_BYTES")) : getpagesize();
	if (name == CLOCK_TICKS)
		return 100;
	abort();
}

// bionic's is the one of POSIX.
int posix_strerror_r(int error, char *text, size_t size) __asm__("strerror_r");
int posix_strerror_r(int error, char *text, size_t size)
{
	snprintf(text, size, "%s", strerror(error));
	return 0;
}

// bionic's attributes are smaller than glibc's, so threads get the defaults.
int pthread_attr_init(void *attributes)
{
	return !attributes;
}

int pthread_attr_destroy(void *attributes)
{
	return !attributes;
}

int pthread_attr_setstacksize(void *attributes, size_t bytes)
{
	return !attributes || !bytes;
}

int pthread_create(void *thread, const void *attributes, void *(*run)(void *), void *argument)
{
	__typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
	(void)attributes;
	return create(thread, NULL, run, argument);
}

// bionic's set of signals is one word, which is all of glibc's that the kernel reads or writes.
int sigfillset(uint64_t *set)
{
	*set = UINT64_MAX;
	return 0;
}

int pthread_sigmask(int how, const uint64_t *set, uint64_t *before)
{
	uint64_t wide[16] = { *set }, wide_before[16];
	__typeof__(pthread_sigmask) *mask = dlsym(RTLD_NEXT, "pthread_sigmask");
	int error = mask(how, wide, wide_before);
	if (before)
		*before = *wide_before;
	return error;
}
