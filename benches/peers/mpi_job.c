/* The work of ../job.rs on MPI, on two ranks, timed and printed in the same way. */
#include <fcntl.h>
#include <math.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { BATCHES = 9, CROSSINGS = 100, LAPS = 4, WIDTH = 64, ROWS = 16, VALUES = 1 << 17, WINDOW = 64, HALO = 4 << 10 };
static const double BATCH_SECONDS = 0.004;

static int rank;
static atomic_long *line;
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

/* The nanoseconds that the line takes from one core to the other, in the lap that was disturbed least. */
static double crossing(void)
{
	long first = (atomic_load(line) + CROSSINGS - 1) / CROSSINGS * CROSSINGS;
	double least = INFINITY;
	MPI_Barrier(MPI_COMM_WORLD);
	for (int lap = 0; lap < LAPS; lap++, first += CROSSINGS) {
		double start = MPI_Wtime();
		for (long turn = first + rank; turn < first + CROSSINGS; turn += 2) {
			while (atomic_load_explicit(line, memory_order_relaxed) != turn)
				;
			atomic_store_explicit(line, turn + 1, memory_order_relaxed);
		}
		double nanos = (MPI_Wtime() - start) * 1e9 / CROSSINGS;
		least = nanos < least ? nanos : least;
	}
	return least;
}

static void report(const char *name, void (*step)(long))
{
	double times[BATCHES][3];
	long count = 2;
	batch(16, step);
	while (batch(count, step) < BATCH_SECONDS)
		count *= 2;
	for (int round = 0; round < BATCHES; round++) {
		times[round][1] = crossing();
		times[round][0] = batch(count, step) / count * 1e6;
		times[round][2] = crossing();
	}
	for (int round = 0; round < BATCHES && rank == 0; round++)
		printf("%s\t%f\t%f\t%f\n", name, times[round][0], times[round][1], times[round][2]);
}

/* The ranks take turns to send. */
static void pass(long index, int count)
{
	if (index % 2 == rank)
		MPI_Send(values, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
	else
		MPI_Recv(values, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void short_latency(long index)
{
	pass(index, 1);
}

static void long_latency(long index)
{
	pass(index, VALUES);
}

static void burst(long index)
{
	MPI_Request requests[WINDOW];
	MPI_Status statuses[WINDOW];
	for (int i = 0; i < WINDOW; i++) {
		if (index % 2 == rank)
			MPI_Isend(values + i, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[i]);
		else
			MPI_Irecv(values + i, 1, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[i]);
	}
	MPI_Waitall(WINDOW, requests, statuses);
}

static void exchange(const double *edge, double *halo, int count)
{
	MPI_Request requests[2];
	MPI_Status statuses[2];
	MPI_Irecv(halo, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[0]);
	MPI_Isend(edge, count, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, &requests[1]);
	MPI_Waitall(2, requests, statuses);
}

static void halo(long index)
{
	(void)index;
	exchange(values, values + HALO, HALO);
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
	exchange(grid[rank == 0 ? ROWS : 1], grid[rank == 0 ? ROWS + 1 : 0], WIDTH);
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
	const char *file = getenv("LINE");
	line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED, file ? open(file, O_RDWR) : -1, 0);
	if (line == MAP_FAILED) {
		perror("mapping the file that LINE names");
		return MPI_Abort(MPI_COMM_WORLD, 1);
	}
	values = calloc(VALUES, sizeof *values);
	grid = calloc(ROWS + 2, sizeof *grid);
	next = calloc(ROWS + 2, sizeof *next);
	for (int y = 0; y < ROWS + 2; y++)
		grid[y][0] = next[y][0] = 1;
	report("Latency, 8 B", short_latency);
	report("Latency, 1 MiB", long_latency);
	report("Burst, 64 of 8 B", burst);
	report("Halo, 32 KiB", halo);
	report("Allreduce, 8 B", short_allreduce);
	report("Allreduce, 1 MiB", long_allreduce);
	report("Broadcast, 1 MiB", broadcast);
	report("Jacobi step", jacobi);
	return MPI_Finalize();
}
