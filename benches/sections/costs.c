// Each figure is the median, over batches, of the calling thread's CPU time for one call.
// The batches of a call and of its bare counterpart take turns.
#define _GNU_SOURCE
#include <coretap.h>
#include <err.h>
#include <linux/perf_event.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 101, CALLS = 5000, SOFTWARE_EVENTS = 8 };

static const char RUSAGE_EVENTS[] = "task-clock,faults,minor-faults,major-faults,cs";
static int group = -1;

static double clock_ns(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static void nothing(void)
{
	__asm__ volatile("");
}

static void mark(void)
{
	coretap_mark("first frame");
}

static void counter(void)
{
	coretap_counter("queue depth", 7);
}

static void section(void)
{
	coretap_end(coretap_begin("decode"));
}

static void bare_clock(void)
{
	clock_ns(CLOCK_BOOTTIME);
}

static void bare_rusage(void)
{
	struct rusage usage;
	for (int edge = 0; edge < 2; edge++) {
		bare_clock();
		sched_getcpu();
		clock_ns(CLOCK_THREAD_CPUTIME_ID);
		getrusage(RUSAGE_THREAD, &usage);
	}
}

static void bare_perf(void)
{
	uint64_t words[3 + SOFTWARE_EVENTS];
	for (int edge = 0; edge < 2; edge++) {
		bare_clock();
		sched_getcpu();
		if (read(group, words, sizeof(words)) != sizeof(words))
			err(1, "read");
	}
}

// The events of `sw`: those from the task clock on.
static bool open_group(void)
{
	for (int event = 0; event < SOFTWARE_EVENTS; event++) {
		struct perf_event_attr attr = { .type = PERF_TYPE_SOFTWARE, .size = sizeof(attr), .config = event + 1 };
		attr.read_format = PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
		attr.disabled = event == 0;
		int fd = syscall(SYS_perf_event_open, &attr, 0, -1, group, 0);
		if (fd < 0)
			return false;
		group = event == 0 ? fd : group;
	}
	return ioctl(group, PERF_EVENT_IOC_ENABLE, 0) == 0;
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double others_ns(void)
{
	return clock_ns(CLOCK_PROCESS_CPUTIME_ID) - clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

// With `events`, it records into `trace` meanwhile.
static void measure(const char *what, void (*call)(void), void (*bare)(void), const char *events, const char *trace)
{
	double costs[2][BATCHES];
	if (events && coretap_start(events, 0, trace))
		errx(1, "%s", coretap_error());
	double others = others_ns();
	for (int batch = 0; batch < BATCHES; batch++) {
		for (int side = 0; side < 2; side++) {
			void (*volatile measured)(void) = side ? bare : call;
			double start = clock_ns(CLOCK_THREAD_CPUTIME_ID);
			for (int calls = 0; calls < CALLS; calls++)
				measured();
			costs[side][batch] = (clock_ns(CLOCK_THREAD_CPUTIME_ID) - start) / CALLS;
		}
		usleep(10000);
	}
	if (events && coretap_stop())
		errx(1, "%s", coretap_error());
	others = events ? (others_ns() - others) / BATCHES / CALLS : 0;
	for (int side = 0; side < 2; side++)
		qsort(costs[side], BATCHES, sizeof(double), ascending);
	double own = costs[0][BATCHES / 2], peer = costs[1][BATCHES / 2];
	printf("C     %-28s %8.1f %8.1f %6.2f %10.0f\n", what, own, peer, own / peer, others);
}

int main(void)
{
	printf("%-34s %8s %8s %6s %10s\n", "ns a call", "coretap", "bare", "ratio", "its thread");
	measure("mark, not recording", mark, nothing, NULL, NULL);
	measure("section, not recording", section, nothing, NULL, NULL);
	measure("mark", mark, bare_clock, "rss", "c-mark.ctap");
	measure("counter", counter, bare_clock, "rss", "c-counter.ctap");
	measure("section, rusage", section, bare_rusage, RUSAGE_EVENTS, "c-rusage.ctap");
	if (open_group())
		measure("section, perf (sw)", section, bare_perf, "sw", "c-perf.ctap");
	else
		puts("C     section, perf (sw): perf is refused to this user");
	return 0;
}
