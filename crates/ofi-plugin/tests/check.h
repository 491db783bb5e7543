/* What the MPI programs share. Each has a variable `rank`, which CHECK prints. */
#pragma once

#include <mpi.h>
#include <stdio.h>

#define CHECK(claim)                                                                      \
	do {                                                                              \
		if (!(claim)) {                                                           \
			fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #claim); \
			MPI_Abort(MPI_COMM_WORLD, 1);                                     \
		}                                                                         \
	} while (0)

#define WORLD MPI_COMM_WORLD
