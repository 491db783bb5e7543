/* What the machine does with no library in the way. pair.h has the usage; PROVIDER is shm or tcp.
 *
 *   shm lat  the message bounced between the cores, through one shared slot each way
 *   shm bw   a bare ring in windows of 64 if the message fits a cache line, else one core's memcpy
 *   tcp lat  send and busy-polled recv on one socket
 *   tcp bw   one send and one recv for each message, and one acknowledgement a window
 *
 * The bandwidth cases are not limits: a library can batch its system calls, or copy on both cores.
 */
#include "pair.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { LINE = 64, PAGE = 4096 };

/* A sequence number and, in the same cache line, the start of the payload. */
struct slot {
	_Atomic long sequence;
	char payload[];
};

static struct pair pair;
static char *shared, *buffer, *copy;

/* Both sides map the server's memory file. */
static void share(size_t size)
{
	char path[64] = "";
	int fd = -1;
	if (!pair.leader) {
		fd = memfd_create("floor", 0);
		require(fd >= 0 && !ftruncate(fd, size), "memfd_create");
		snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
	}
	swap(&pair, path, sizeof path);
	path[sizeof path - 1] = 0;
	if (pair.leader)
		fd = open(path, O_RDWR);
	shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
	require(shared != MAP_FAILED, "mmap");
}

static inline void pass(bool sending, size_t offset, long sequence, size_t size)
{
	struct slot *slot = (void *)(shared + offset);
	if (sending) {
		memcpy(slot->payload, buffer, size);
		atomic_store_explicit(&slot->sequence, sequence, memory_order_release);
	} else {
		while (atomic_load_explicit(&slot->sequence, memory_order_acquire) != sequence)
			;
		memcpy(buffer, slot->payload, size);
	}
}

/* A slot for each way. Their offsets in a page differ, and differ from the buffer's, or copies would alias. */
static size_t second_slot(void)
{
	return (pair.size / PAGE + 2) * PAGE + 4 * LINE;
}

static void shm_round_trip(long step)
{
	pass(pair.leader, 0, step, pair.size);
	pass(!pair.leader, second_slot(), step, pair.size);
}

static void ring_window(long step)
{
	for (int i = 0; i < WINDOW; i++)
		pass(pair.leader, i * LINE, step, pair.size);
	pass(!pair.leader, (WINDOW + 2) * LINE, step, 0);
}

static void copy_window(long step)
{
	(void)step;
	for (int i = 0; i < WINDOW; i++) {
		memcpy(copy, buffer, pair.size);
		__asm__ volatile("" : : "r"(copy) : "memory");
	}
}

static void transfer(bool sending, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t n = sending ? send(pair.link, buffer + done, size - done, MSG_DONTWAIT)
				    : recv(pair.link, buffer + done, size - done, MSG_DONTWAIT);
		require(n > 0 || (n < 0 && errno == EAGAIN), "socket");
		done += n > 0 ? n : 0;
	}
}

static void tcp_round_trip(long step)
{
	(void)step;
	transfer(pair.leader, pair.size);
	transfer(!pair.leader, pair.size);
}

static void tcp_window(long step)
{
	(void)step;
	for (int i = 0; i < WINDOW; i++)
		transfer(pair.leader, pair.size);
	transfer(!pair.leader, 1);
}

static double shm_time(void)
{
	if (pair.latency) {
		share(2 * second_slot());
		return measure(&pair, shm_round_trip);
	}
	if (sizeof(struct slot) + pair.size <= LINE) {
		share((WINDOW + 3) * LINE);
		return measure(&pair, ring_window);
	}
	copy = filled(pair.size, 2);
	return pair.leader ? measure(&pair, copy_window) : 0;
}

int main(int argc, char **argv)
{
	pair = pair_up(argc, argv);
	buffer = filled(pair.size + PAGE, 1) + PAGE / 2;
	if (!strcmp(pair.provider, "shm"))
		report(&pair, shm_time());
	else
		report(&pair, pair.latency ? measure(&pair, tcp_round_trip) : measure(&pair, tcp_window));
	swap(&pair, buffer, 1);
	return 0;
}
