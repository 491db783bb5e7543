/* The work of fabtest's tagged benchmarks, over whichever library the including program drives.
 *
 *   lat       ping-pong, half the round trip
 *   bw        windows of 64 messages into one buffer, and one acknowledgement a window
 *   bw-owned  the same, into 64 buffers
 *
 * With the traffic mpi, receives are directed and masked, tags vary, a message names its sender, and what
 * fits is injected. With rpc, receives take one exact tag from any source, and a window's sends each owe a
 * completion. fabtests/src/bench/traffic.rs has the same numbers.
 */
#include "pair.h"

#include <stdint.h>

enum { DATA_TAG = 1, ACK_TAG = 2, TAGS = 1 << 15, RANK = 1, LINE = 64 };

static struct pair pair;
static char *out, *in;
static size_t in_size;
static size_t stride; /* From one receive buffer of a window to the next. */
static uint64_t send_tag, recv_tag;
static long owed;

/* The program defines these. A post adds to `owed` if a completion will come, and `reap` subtracts. */
static void post_recv(char *buffer, size_t size, uint64_t tag);
static void post_send(size_t size, uint64_t tag, bool may_inject);
static void reap(void);

static inline uint64_t next(uint64_t *tag)
{
	*tag = (*tag + pair.mpi) % TAGS;
	return *tag;
}

static void settle(void)
{
	while (owed > 0)
		reap();
}

static void round_trip(long step)
{
	(void)step;
	if (pair.leader)
		post_send(pair.size, next(&send_tag), true);
	post_recv(in, pair.size, next(&recv_tag));
	settle();
	if (!pair.leader)
		post_send(pair.size, next(&send_tag), true);
}

static void window(long step)
{
	(void)step;
	if (pair.leader)
		post_recv(in, 1, next(&recv_tag));
	for (int i = 0; i < WINDOW; i++) {
		if (pair.leader)
			post_send(pair.size, next(&send_tag), pair.mpi);
		else
			post_recv(in + i * stride, pair.size, next(&recv_tag));
	}
	settle();
	if (!pair.leader)
		post_send(1, next(&send_tag), true);
}

/* Meets the other side and makes the buffers. */
static void prepare(int argc, char **argv)
{
	pair = pair_up(argc, argv);
	stride = pair.owned && !pair.leader ? (pair.size + LINE - 1) / LINE * LINE : 0;
	in_size = (WINDOW - 1) * stride + pair.size;
	out = filled(pair.size, pair.leader ? 'L' : 'F');
	in = filled(in_size, 0);
	send_tag = pair.latency || pair.leader ? DATA_TAG : ACK_TAG;
	recv_tag = pair.latency || !pair.leader ? DATA_TAG : ACK_TAG;
}

/* A barrier that progresses, since the other side may need that to get here. */
static void meet(void)
{
	char byte = 0;
	require(send(pair.link, &byte, 1, MSG_NOSIGNAL) == 1, "writing to the other side");
	ssize_t got;
	while ((got = recv(pair.link, &byte, 1, MSG_DONTWAIT)) < 0 && errno == EAGAIN)
		reap();
	require(got == 1, "reading from the other side");
}

/* Does the work, and returns microseconds a transfer once both sides have finished. */
static double work(void)
{
	double microseconds = pair.latency ? measure(&pair, round_trip) : measure(&pair, window);
	settle();
	meet();
	for (int i = 0; i < WINDOW && !pair.leader; i++) {
		if (in[i * stride] != 'L' || in[i * stride + pair.size - 1] != 'L') {
			fputs("the received bytes are wrong\n", stderr);
			exit(1);
		}
	}
	return microseconds;
}
