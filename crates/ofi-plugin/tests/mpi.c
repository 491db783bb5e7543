/* Point-to-point, probe, cancel, collectives and one-sided MPI, with all data checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"

/* From empty, through inject and eager, to rendezvous on every transport. */
static const int counts[] = { 0, 1, 1000, 1025, 40000, 600000 };
enum { SIZES = sizeof counts / sizeof *counts, MOST = 600000 };

static int rank, size, left, right, *out, *in;

static int value(int from, int round, int index)
{
	return from * 7919 + round * 104729 + index;
}

static void fill(int round, int count)
{
	for (int i = 0; i < count; i++) {
		out[i] = value(rank, round, i);
		in[i] = -1;
	}
}

static void verify(const int *data, int from, int round, int count)
{
	for (int i = 0; i < count; i++)
		CHECK(data[i] == value(from, round, i));
}

static void ring(void)
{
	for (int round = 0; round < 2 * SIZES; round++) {
		int count = counts[round / 2], got;
		MPI_Request request;
		MPI_Status status;
		fill(round, count);
		(round % 2 ? MPI_Issend : MPI_Isend)(out, count, MPI_INT, right, round, WORLD, &request);
		MPI_Recv(in, MOST, MPI_INT, round % 3 ? left : MPI_ANY_SOURCE, round, WORLD, &status);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		MPI_Get_count(&status, MPI_INT, &got);
		CHECK(got == count && status.MPI_SOURCE == left && status.MPI_TAG == round);
		verify(in, left, round, count);
	}
}

static void probes(void)
{
	for (int round = 0; round < SIZES; round++) {
		int count = counts[round], got, found;
		MPI_Request request;
		MPI_Message message;
		MPI_Status status;
		fill(round, count);
		MPI_Isend(out, count, MPI_INT, right, 100, WORLD, &request);
		MPI_Probe(MPI_ANY_SOURCE, 100, WORLD, &status);
		MPI_Get_count(&status, MPI_INT, &got);
		CHECK(got == count && status.MPI_SOURCE == left);
		MPI_Iprobe(MPI_ANY_SOURCE, 101, WORLD, &found, MPI_STATUS_IGNORE);
		CHECK(!found);
		MPI_Mprobe(left, 100, WORLD, &message, &status);
		MPI_Mrecv(in, count, MPI_INT, &message, &status);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		verify(in, left, round, count);
	}
}

static void cancel_and_truncate(void)
{
	MPI_Request request;
	MPI_Status status;
	int cancelled, class;
	MPI_Irecv(in, 1, MPI_INT, left, 200, WORLD, &request);
	MPI_Cancel(&request);
	MPI_Wait(&request, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);

	fill(0, 10);
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	MPI_Isend(out, 10, MPI_INT, right, 201, WORLD, &request);
	MPI_Error_class(MPI_Recv(in, 4, MPI_INT, left, 201, WORLD, &status), &class);
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	CHECK(class == MPI_ERR_TRUNCATE && in[4] == -1);
}

static void collectives(void)
{
	for (int round = 1; round < SIZES; round++) {
		int count = counts[round], root = round % size, share = count / size;
		fill(round, count);
		MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, WORLD);
		verify(in, size - 1, round, count);
		MPI_Alltoall(out, share, MPI_INT, in, share, MPI_INT, WORLD);
		for (int i = 0; i < share * size; i++)
			CHECK(in[i] == value(i / share, round, rank * share + i % share));
		MPI_Bcast(out, count, MPI_INT, root, WORLD);
		verify(out, root, round, count);
	}
}

/* The windows are the program's own memory, since Open MPI shares what MPI_Win_allocate gives within a host. */
static void put_and_get(void)
{
	static int exposed[MOST];
	MPI_Win window;
	MPI_Win_create(exposed, sizeof exposed, sizeof(int), MPI_INFO_NULL, WORLD, &window);
	for (int round = 1; round < SIZES; round++) {
		int count = counts[round];
		fill(round, count);
		MPI_Win_fence(0, window);
		MPI_Put(out, count, MPI_INT, right, 0, count, MPI_INT, window);
		MPI_Win_fence(0, window);
		verify(exposed, left, round, count);
		MPI_Get(in, count, MPI_INT, right, 0, count, MPI_INT, window);
		MPI_Win_fence(0, window);
		verify(in, rank, round, count);
	}
	MPI_Win_free(&window);
}

static void atomics(void)
{
	enum { TURNS = 50 };
	struct { long tickets, owner; double total; } shared = { .owner = -1 };
	MPI_Win window;
	long one = 1, ticket, sum = 0, all, nobody = -1, me = rank, before, won, winners;
	double half = 0.5;
	MPI_Win_create(&shared, sizeof shared, 8, MPI_INFO_NULL, WORLD, &window);
	MPI_Barrier(WORLD);
	MPI_Win_lock_all(0, window);
	for (int turn = 0; turn < TURNS; turn++) {
		MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Accumulate(&half, 1, MPI_DOUBLE, 0, 2, 1, MPI_DOUBLE, MPI_SUM, window);
		MPI_Win_flush(0, window);
		sum += ticket;
	}
	MPI_Compare_and_swap(&me, &nobody, &before, MPI_LONG, 0, 1, window);
	MPI_Win_unlock_all(window);
	won = before == nobody;
	MPI_Allreduce(&sum, &all, 1, MPI_LONG, MPI_SUM, WORLD);
	MPI_Allreduce(&won, &winners, 1, MPI_LONG, MPI_SUM, WORLD);
	long tickets = TURNS * size;
	CHECK(all == tickets * (tickets - 1) / 2 && winners == 1);
	CHECK(rank != 0 || (shared.tickets == tickets && shared.total == half * tickets));
	MPI_Win_free(&window);
}

static void dynamic_window(void)
{
	MPI_Win window;
	MPI_Aint mine, theirs;
	fill(9, 1000);
	MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
	MPI_Win_attach(window, in, 1000 * sizeof(int));
	MPI_Get_address(in, &mine);
	MPI_Sendrecv(&mine, 1, MPI_AINT, left, 0, &theirs, 1, MPI_AINT, right, 0, WORLD, MPI_STATUS_IGNORE);
	MPI_Win_fence(0, window);
	MPI_Put(out, 1000, MPI_INT, right, theirs, 1000, MPI_INT, window);
	MPI_Win_fence(0, window);
	verify(in, left, 9, 1000);
	MPI_Win_detach(window, in);
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	left = (rank + size - 1) % size, right = (rank + 1) % size;
	out = malloc(MOST * sizeof(int)), in = malloc(MOST * sizeof(int));
	CHECK(out && in);
	ring();
	probes();
	cancel_and_truncate();
	collectives();
	put_and_get();
	atomics();
	dynamic_window();
	MPI_Barrier(WORLD);
	if (rank == 0)
		printf("%d ranks passed\n", size);
	return MPI_Finalize();
}
