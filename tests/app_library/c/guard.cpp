// The header's guard, from C++.
#include <coretap.h>

int main(int, char **argv)
{
	if (coretap_start("rss", 0, argv[1]) != CORETAP_OK)
		return 1;
	{
		coretap::Section outer("outer");
		coretap::Section inner("inner");
	}
	return coretap_stop();
}
