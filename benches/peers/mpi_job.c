/* The work of ../job.rs on MPI, timed in the same way, on two ranks. Rank 0 prints each name and its microseconds. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 9, WIDTH = 64, ROWS = 16, VALUES = 1 << 17 };
static const double BATCH_SECONDS = 0.004;

static int rank;
static double *values;
static double (*grid)[WIDTH], (*next)[WIDTH];

/* The seconds of `count` steps, on the slower rank. */
static double batch(long count, void (*step)(long))
{
	MPI_Barrier(MPI_COMM_WORLD);
	double start = MPI_Wtime();
	for (long index = 0; index < count; index++)
		step(index);
	double seconds = MPI_Wtime() - start;
	MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return seconds;
}

static int ascending(const void *one, const void *other)
{
	double a = *(const double *)one, b = *(const double *)other;
	return (a > b) - (a < b);
}

static void report(const char *name, void (*step)(long))
{
	double times[BATCHES];
	long count = 2;
	batch(16, step);
	while (batch(count, step) < BATCH_SECONDS)
		count *= 2;
	for (int round = 0; round < BATCHES; round++)
		times[round] = batch(count, step);
	qsort(times, BATCHES, sizeof *times, ascending);
	if (rank == 0)
		printf("%s\t%f\n", name, times[BATCHES / 2] / count * 1e6);
}

static void short_allreduce(long index)
{
	(void)index;
	MPI_Allreduce(MPI_IN_PLACE, values, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void long_allreduce(long index)
{
	(void)index;
	MPI_Allreduce(MPI_IN_PLACE, values, VALUES, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void broadcast(long index)
{
	MPI_Bcast(values, VALUES, MPI_DOUBLE, index % 2, MPI_COMM_WORLD);
}

static double sweep(double (*restrict grid)[WIDTH], double (*restrict next)[WIDTH])
{
	double change = 0;
	for (int y = 1; y <= ROWS; y++)
		for (int x = 1; x < WIDTH - 1; x++) {
			next[y][x] = (grid[y - 1][x] + grid[y + 1][x] + grid[y][x - 1] + grid[y][x + 1]) / 4;
			double moved = fabs(next[y][x] - grid[y][x]);
			change = moved > change ? moved : change;
		}
	return change;
}

static void jacobi(long index)
{
	(void)index;
	MPI_Request requests[2];
	MPI_Status statuses[2];
	MPI_Isend(grid[rank == 0 ? ROWS : 1], WIDTH, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[0]);
	MPI_Irecv(grid[rank == 0 ? ROWS + 1 : 0], WIDTH, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[1]);
	MPI_Waitall(2, requests, statuses);
	double change = sweep(grid, next);
	double (*old)[WIDTH] = grid;
	grid = next;
	next = old;
	MPI_Allreduce(MPI_IN_PLACE, &change, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	values = calloc(VALUES, sizeof *values);
	grid = calloc(ROWS + 2, sizeof *grid);
	next = calloc(ROWS + 2, sizeof *next);
	for (int y = 0; y < ROWS + 2; y++)
		grid[y][0] = next[y][0] = 1;
	report("Allreduce, 8 B", short_allreduce);
	report("Allreduce, 1 MiB", long_allreduce);
	report("Broadcast, 1 MiB", broadcast);
	report("Jacobi step", jacobi);
	return MPI_Finalize();
}
