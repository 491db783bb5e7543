/* Ends the program when a call of UCX fails. */
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define CHECK(call) check(call, #call)

static inline void check(ucs_status_t status, const char *what)
{
	if (status != UCS_OK) {
		fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
		exit(1);
	}
}
