// Measures sections of a C program.
//
//   cc -I target/dist/host android/examples/sections.c -L target/dist/host -lcoretap -o sections
//   ./sections app.ctap     records ten frames into a file
//   ./sections serve        draws frames until it is ended, for `coretap record --app sections`
#define _POSIX_C_SOURCE 200809L
#include <coretap.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PIXELS = 20000 };

static int compare(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

static void draw_frame(void)
{
	static int pixels[PIXELS];
	coretap_section frame = coretap_begin("frame");

	coretap_section section = coretap_begin("decode");
	for (int at = 0; at < PIXELS; at++)
		pixels[at] = rand() % 65536;
	coretap_end(section);

	section = coretap_begin("sort");
	qsort(pixels, PIXELS, sizeof(*pixels), compare);
	coretap_end(section);

	coretap_counter("median pixel", pixels[PIXELS / 2]);
	coretap_end(frame);
}

static void check(int status)
{
	if (status != CORETAP_OK) {
		fprintf(stderr, "sections: %s\n", coretap_error());
		exit(1);
	}
}

int main(int argc, char **argv)
{
	if (argc != 2) {
		fputs("usage: sections OUTPUT | serve\n", stderr);
		return 2;
	}
	if (strcmp(argv[1], "serve") == 0) {
		check(coretap_serve());
		for (;;) {
			draw_frame();
			nanosleep(&(struct timespec){ .tv_nsec = 16 * 1000 * 1000 }, NULL);
		}
	}
	check(coretap_start("freq,mem,sw,ipc", 0, argv[1]));
	for (int frame = 0; frame < 10; frame++) {
		draw_frame();
		if (frame == 0)
			coretap_mark("first frame");
	}
	check(coretap_stop());
	return 0;
}
