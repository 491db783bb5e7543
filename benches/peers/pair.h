/* What the peer benchmarks share: their arguments, a socket between their two sides, and the report.
 *
 *   PROGRAM [--traffic mpi|rpc] PROVIDER lat|bw|bw-owned SIZE ITERATIONS CPU OWN_ADDRESS PORT [SERVER_ADDRESS]
 *
 * Without SERVER_ADDRESS it is the server, and waits on OWN_ADDRESS and PORT. The client leads: it sends
 * first, keeps the time, and prints one line of JSON.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 64 };

struct pair {
	const char *provider;
	const char *own_address;
	bool latency;
	bool owned; /* Each receive of a window has a buffer of its own. */
	bool mpi; /* The traffic is mpi, which is the default. */
	bool leader;
	size_t size;
	long iterations;
	int link;
};

static inline void require(bool ok, const char *what)
{
	if (!ok) {
		perror(what);
		exit(1);
	}
}

static inline double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Filled, so that no page fault is timed. */
static inline char *filled(size_t size, char byte)
{
	char *memory = valloc(size);
	require(memory, "valloc");
	return memset(memory, byte, size);
}

static inline struct addrinfo *socket_address(const char *address, const char *port)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST }, *found;
	int error = getaddrinfo(address, port, &hints, &found);
	if (error) {
		fprintf(stderr, "%s: %s\n", address, gai_strerror(error));
		exit(2);
	}
	return found;
}

static inline int join(const char *own_address, const char *port, const char *server_address)
{
	struct addrinfo *own = socket_address(own_address, server_address ? "0" : port);
	int fd = socket(own->ai_family, SOCK_STREAM, 0), on = 1;
	require(fd >= 0 && !setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "socket");
	require(!bind(fd, own->ai_addr, own->ai_addrlen), "bind");
	freeaddrinfo(own);
	if (server_address) {
		struct addrinfo *server = socket_address(server_address, port);
		require(!connect(fd, server->ai_addr, server->ai_addrlen), "connect");
		freeaddrinfo(server);
	} else {
		int listener = fd;
		require(!listen(listener, 1) && (fd = accept(listener, NULL, NULL)) >= 0, "accept");
		close(listener);
	}
	require(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
	return fd;
}

/* Reads the arguments, pins this process and meets the other side. */
static inline struct pair pair_up(int argc, char **argv)
{
	const char *program = argv[0], *traffic = "mpi";
	if (argc > 2 && !strcmp(argv[1], "--traffic")) {
		traffic = argv[2];
		argc -= 2;
		argv += 2;
	}
	bool mpi = !strcmp(traffic, "mpi");
	if (argc < 8 || argc > 9 || atol(argv[3]) < 1 || atol(argv[4]) < 1 || (!mpi && strcmp(traffic, "rpc"))) {
		fprintf(stderr,
			"usage: %s [--traffic mpi|rpc] PROVIDER lat|bw|bw-owned SIZE ITERATIONS CPU OWN_ADDRESS PORT"
			" [SERVER_ADDRESS]\n",
			program);
		exit(2);
	}
	cpu_set_t cpus;
	CPU_ZERO(&cpus);
	CPU_SET(atoi(argv[5]), &cpus);
	require(!sched_setaffinity(0, sizeof cpus, &cpus), "pinning to the CPU");
	return (struct pair){
		.provider = argv[1],
		.own_address = argv[6],
		.latency = !strcmp(argv[2], "lat"),
		.owned = !strcmp(argv[2], "bw-owned"),
		.mpi = mpi,
		.leader = argc == 9,
		.size = atol(argv[3]),
		.iterations = atol(argv[4]),
		.link = join(argv[6], argv[7], argv[8]),
	};
}

/* Replaces `bytes` with the other side's, so it is also a barrier. */
static inline void swap(const struct pair *pair, void *bytes, size_t size)
{
	require(send(pair->link, bytes, size, MSG_NOSIGNAL) == (ssize_t)size, "writing to the other side");
	require(recv(pair->link, bytes, size, MSG_WAITALL) == (ssize_t)size, "reading from the other side");
}

/* Times `step`, after a tenth as many steps to warm up. A step is a round trip or a window, and gets its
 * number, from 1. Returns microseconds a transfer. Inlined, so that the call of `step` costs nothing.
 */
static inline __attribute__((always_inline)) double measure(const struct pair *pair, void (*step)(long))
{
	long steps = pair->latency ? pair->iterations : (pair->iterations + WINDOW - 1) / WINDOW;
	long warmup = (steps + 9) / 10;
	double start = 0;
	for (long i = 1; i <= warmup + steps; i++) {
		if (i == warmup + 1)
			start = now();
		step(i);
	}
	return (now() - start) * 1e6 / steps / (pair->latency ? 2 : WINDOW);
}

static inline void report(const struct pair *pair, double microseconds)
{
	if (pair->leader)
		printf("{\"size\": %zu, \"usec_per_xfer\": %.5f}\n", pair->size, microseconds);
}
