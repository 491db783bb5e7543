/* Messages of every size around a ring, with every byte checked, and a shared counter that must come out exact. It goes
 * on until a little after the file that its argument names exists, so that the network can fail meanwhile. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "check.h"

enum { LONGEST = 300000, SIZES = 5, ADDS = 4, LAST_ROUNDS = 3 };

static const int words[SIZES] = {1, 100, 5000, 40000, LONGEST};
static uint64_t out[SIZES][LONGEST], in[SIZES][LONGEST];
static int rank, size;

static uint64_t word(int sender, long round, int message, int at)
{
	return (((round * size + sender) * SIZES + message) * LONGEST + at) * UINT64_C(0x9e3779b97f4a7c15);
}

/* All have one tag, so each finds its receive only if they arrive once and in order. */
static void pass_on(long round)
{
	int left = (rank + size - 1) % size;
	MPI_Request requests[2 * SIZES];
	MPI_Status statuses[2 * SIZES];
	for (int message = 0; message < SIZES; message++) {
		for (int at = 0; at < words[message]; at++)
			out[message][at] = word(rank, round, message, at);
		MPI_Irecv(in[message], words[message], MPI_UINT64_T, left, 0, WORLD, &requests[message]);
		MPI_Isend(out[message], words[message], MPI_UINT64_T, (rank + 1) % size, 0, WORLD,
			  &requests[SIZES + message]);
	}
	MPI_Waitall(2 * SIZES, requests, statuses);
	for (int message = 0; message < SIZES; message++)
		for (int at = 0; at < words[message]; at++)
			CHECK(in[message][at] == word(left, round, message, at));
}

int main(int argc, char **argv)
{
	static long counter;
	long rounds = 0, one = 1, ticket, tickets = 0, all_tickets;
	MPI_Win window;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	CHECK(argc == 2);
	MPI_Win_create(&counter, sizeof counter, 8, MPI_INFO_NULL, WORLD, &window);
	MPI_Win_lock_all(0, window);
	for (int left = LAST_ROUNDS; left > 0; rounds++) {
		pass_on(rounds);
		for (int add = 0; add < ADDS; add++) {
			MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
			MPI_Win_flush(0, window);
			tickets += ticket;
		}
		if (rounds == 0 && rank == 0) {
			printf("under way\n");
			fflush(stdout);
		}
		left -= access(argv[1], F_OK) == 0;
		MPI_Bcast(&left, 1, MPI_INT, 0, WORLD);
	}
	MPI_Allreduce(&tickets, &all_tickets, 1, MPI_LONG, MPI_SUM, WORLD);
	MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_NO_OP, window);
	MPI_Win_unlock_all(window);
	long count = rounds * size * ADDS;
	CHECK(ticket == count && all_tickets == count * (count - 1) / 2);
	MPI_Win_free(&window);
	if (rank == 0)
		printf("%d ranks passed %ld rounds\n", size, rounds);
	return MPI_Finalize();
}
