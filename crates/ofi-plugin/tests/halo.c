/* A stencil on a ring of ranks: thousands of short halo exchanges, and an allreduce now and then. Each rank also
 * computes the whole ring alone, and checks every halo and every sum against that. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "check.h"

enum { CELLS = 16, STEPS = 2000, STEPS_PER_SUM = 100, MOST_RANKS = 64 };
enum { LEFT, RIGHT, SIDES };

/* The cells beyond each end of this rank's own, for one step. */
struct halo {
	uint64_t cell[SIDES];
	MPI_Request receive[SIDES];
};

static int rank, size, neighbour[SIDES];

/* With two ranks both neighbours are the same, so the tag tells the sides apart. */
static int tag(int step, int receivers_side)
{
	return step * SIDES + receivers_side;
}

static void expect(struct halo *halo, int step)
{
	for (int side = 0; side < SIDES; side++)
		MPI_Irecv(&halo->cell[side], 1, MPI_UINT64_T, neighbour[side], tag(step, side), WORLD,
			  &halo->receive[side]);
}

static void exchange(struct halo *halo, const uint64_t *own, int step)
{
	MPI_Request send[SIDES];
	MPI_Status status[SIDES];
	MPI_Isend(&own[0], 1, MPI_UINT64_T, neighbour[LEFT], tag(step, RIGHT), WORLD, &send[LEFT]);
	MPI_Isend(&own[CELLS - 1], 1, MPI_UINT64_T, neighbour[RIGHT], tag(step, LEFT), WORLD, &send[RIGHT]);
	MPI_Waitall(SIDES, send, status);
	MPI_Waitall(SIDES, halo->receive, status);
	for (int side = 0; side < SIDES; side++)
		CHECK(status[side].MPI_SOURCE == neighbour[side] && status[side].MPI_TAG == tag(step, side));
}

static void advance(uint64_t *cells, int count, uint64_t left, uint64_t right)
{
	for (int i = 0; i < count; i++) {
		uint64_t old = cells[i];
		cells[i] = 3 * left + 5 * old + 7 * (i + 1 < count ? cells[i + 1] : right) + 1;
		left = old;
	}
}

static uint64_t sum(const uint64_t *cells, int count)
{
	uint64_t total = 0;
	for (int i = 0; i < count; i++)
		total += cells[i] >> 32;
	return total;
}

int main(int argc, char **argv)
{
	uint64_t whole[MOST_RANKS * CELLS], own[CELLS];
	struct halo halos[2];
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	CHECK(size <= MOST_RANKS);
	neighbour[LEFT] = (rank + size - 1) % size;
	neighbour[RIGHT] = (rank + 1) % size;
	int count = size * CELLS;
	for (int i = 0; i < count; i++)
		whole[i] = (i + 1) * UINT64_C(0x9e3779b97f4a7c15);
	memcpy(own, &whole[rank * CELLS], sizeof own);

	expect(&halos[0], 0);
	for (int step = 0; step < STEPS; step++) {
		struct halo *halo = &halos[step % 2];
		/* A neighbour needs this step's halo to send the next, so that one always finds its receive. */
		if (step + 1 < STEPS)
			expect(&halos[(step + 1) % 2], step + 1);
		exchange(halo, own, step);
		advance(own, CELLS, halo->cell[LEFT], halo->cell[RIGHT]);
		advance(whole, count, whole[count - 1], whole[0]);
		CHECK(memcmp(own, &whole[rank * CELLS], sizeof own) == 0);
		if ((step + 1) % STEPS_PER_SUM == 0) {
			uint64_t part = sum(own, CELLS), total = 0;
			MPI_Allreduce(&part, &total, 1, MPI_UINT64_T, MPI_SUM, WORLD);
			CHECK(total == sum(whole, count));
		}
	}
	if (rank == 0)
		printf("%d ranks passed\n", size);
	return MPI_Finalize();
}
