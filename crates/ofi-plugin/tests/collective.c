/* FI_COLLECTIVE among processes that this program forks: every call against a serial result, subgroups, each way to
 * wait, refusals, and members that disagree, leave or die. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(call, expected)                                                                                  \
	do {                                                                                                \
		long got = (long) (call);                                                                   \
		if (got != (long) (expected)) {                                                             \
			printf("rank %d, line %d: %s is %ld, not %s\n", rank, __LINE__, #call, got, #expected); \
			exit(1);                                                                            \
		}                                                                                           \
	} while (0)
#define OK(call) IS(call, 0)

/* PATIENCE is under connect_timeout, so a death must show without that. */
enum { RANKS = 5, VICTIM = 3, PATIENCE = 20000, LONG = 40000 };
#define NONE FI_ADDR_NOTAVAIL

static struct {
	pthread_barrier_t all;
	struct sockaddr_in6 names[RANKS];
} *shared;

static int rank;
static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_eq *eq;
static struct fid_cq *cq, *receives;
static struct fid_cntr *counter;
static struct fid_ep *ep;
static uint64_t in[RANKS * LONG], out[RANKS * LONG];

static void meet(void) { pthread_barrier_wait(&shared->all); }

static int ask(uint64_t caps, enum fi_ep_type type, struct fi_info **found)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = caps, hints->ep_attr->type = type;
	int status = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, found);
	fi_freeinfo(hints);
	return status;
}

static void start(void)
{
	struct fi_info *other;
	size_t len = sizeof shared->names[0];
	IS(ask(FI_MSG | FI_COLLECTIVE, FI_EP_MSG, &other), -FI_ENODATA);
	IS(ask(FI_MSG | FI_COLLECTIVE | FI_NAMED_RX_CTX, FI_EP_RDM, &other), -FI_ENODATA);
	OK(ask(FI_MSG | FI_TAGGED | FI_COLLECTIVE, FI_EP_RDM, &info));
	OK(strcmp(info->fabric_attr->prov_name, "ferrofab"));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD };
	OK(fi_cq_open(domain, &attr, &cq, NULL));
	OK(fi_cq_open(domain, &attr, &receives, NULL));
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &counter, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &eq->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_SELECTIVE_COMPLETION));
	OK(fi_ep_bind(ep, &receives->fid, FI_RECV));
	OK(fi_ep_bind(ep, &counter->fid, FI_SEND));
	OK(fi_enable(ep));
	OK(fi_control(&ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_COMPLETION }));
	OK(fi_getname(&ep->fid, &shared->names[rank], &len));
	meet();
	for (int each = 0; each < RANKS; each++)
		IS(fi_av_insert(av, &shared->names[each], 1, NULL, 0, NULL), 1);
}

static struct fid_av_set *set_of(fi_addr_t first, fi_addr_t last, uint64_t stride, uint64_t flags)
{
	struct fid_av_set *set;
	struct fi_av_set_attr attr = { .start_addr = first, .end_addr = last, .stride = stride, .flags = flags };
	OK(fi_av_set(av, &attr, &set, NULL));
	return set;
}

/* Closes the set. */
static struct fid_mc *join(struct fid_av_set *set, fi_addr_t parent)
{
	struct fid_mc *group;
	struct fi_eq_entry entry;
	uint32_t event;
	OK(fi_join_collective(ep, parent, set, 0, &group, &event));
	IS(fi_eq_sread(eq, &event, &entry, sizeof entry, PATIENCE, 0), sizeof entry);
	IS(event == FI_JOIN_COMPLETE && entry.fid == &group->fid && entry.context == &event, 1);
	OK(fi_close(&set->fid));
	return group;
}

static struct fid_mc *join_all(void) { return join(set_of(NONE, NONE, 0, FI_UNIVERSE), NONE); }

/* Takes turns at polling, at sleeping in the library, and at sleeping outside it. */
static void success(void *context)
{
	static int turn;
	struct fi_cq_msg_entry entry;
	struct pollfd readable = { .events = POLLIN };
	int way = (turn++ + rank) % 3;
	OK(fi_control(&cq->fid, FI_GETWAIT, &readable.fd));
	ssize_t status = way == 0 ? fi_cq_sread(cq, &entry, 1, NULL, PATIENCE) : -FI_EAGAIN;
	while (way > 0 && (status = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		if (way == 2 && fi_trywait(fabric, (struct fid *[]){ &cq->fid }, 1) == 0)
			IS(poll(&readable, 1, PATIENCE), 1);
	IS(status, 1);
	IS(entry.op_context == context && entry.flags == FI_COLLECTIVE, 1);
}

static void failure(int expected, const char *cause)
{
	struct fi_cq_err_entry entry = { 0 };
	char text[200];
	IS(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE), -FI_EAVAIL);
	IS(fi_cq_readerr(cq, &entry, 0), 1);
	IS(entry.err, expected);
	IS(entry.op_context == out && entry.flags == FI_COLLECTIVE, 1);
	IS(!strstr(fi_cq_strerror(cq, entry.prov_errno, NULL, text, sizeof text), cause), 0);
}

static const char *port_of(int member)
{
	static char text[16];
	sprintf(text, ":%d)", ntohs(shared->names[member].sin6_port));
	return text;
}

static uint64_t value(int member, size_t index) { return 1000003 * (member + 1) + 7 * index; }

/* Runs a call, and compares the first `len` elements of `out` with `expected`, a function of `at`. */
#define CHECK(call, len, expected)                               \
	do {                                                     \
		OK(call);                                        \
		success(out);                                    \
		for (size_t at = 0; at < (size_t) (len); at++)   \
			IS(out[at], expected);                   \
		memset(out, 0, size * count * sizeof *out);      \
	} while (0)
#define ARRAYS in, count, NULL, out, NULL, to
#define END FI_COMPLETION, out

static void every_call(struct fid_mc *group, const int *members, int size, size_t count)
{
	fi_addr_t to = fi_mc_addr(group);
	int root = members[size - 1], is_root = rank == root;
	size_t own = 0;
	uint64_t sum = 0;
	for (int each = 0; each < size; each++) {
		own = members[each] == rank ? each : own;
		sum += value(members[each], 0);
	}
	for (size_t at = 0; at < size * count; at++)
		in[at] = value(rank, at);
	CHECK(fi_barrier(ep, to, out), 0, 0);
	memcpy(out, in, count * sizeof *in);
	CHECK(fi_broadcast(ep, out, count, NULL, to, root, FI_UINT64, END), count, value(root, at));
	CHECK(fi_allreduce(ep, ARRAYS, FI_UINT64, FI_SUM, END), count, sum + 7 * size * at);
	CHECK(fi_reduce(ep, ARRAYS, root, FI_UINT64, FI_SUM, END), count, is_root ? sum + 7 * size * at : 0);
	CHECK(fi_reduce_scatter(ep, ARRAYS, FI_UINT64, FI_SUM, END), count, sum + 7 * size * (own * count + at));
	CHECK(fi_allgather(ep, ARRAYS, FI_UINT64, END), size * count, value(members[at / count], at % count));
	CHECK(fi_gather(ep, ARRAYS, root, FI_UINT64, END), is_root * size * count, value(members[at / count], at % count));
	CHECK(fi_scatter(ep, is_root ? in : NULL, count, NULL, out, NULL, to, root, FI_UINT64, END), count,
	      value(root, own * count + at));
	CHECK(fi_alltoall(ep, ARRAYS, FI_FLOAT_COMPLEX, END), size * count, value(members[at / count], own * count + at % count));

	/* In place. */
	memcpy(out, in, count * sizeof *in);
	CHECK(fi_allreduce(ep, out, count, NULL, out, NULL, to, FI_UINT64, FI_SUM, END), count, sum + 7 * size * at);
	memcpy(out, in, size * count * sizeof *in);
	CHECK(fi_alltoall(ep, out, count, NULL, out, NULL, to, FI_UINT64, END), size * count,
	      value(members[at / count], own * count + at % count));
}

static void subgroups(struct fid_mc *world)
{
	struct fid_av_set *set = set_of(NONE, NONE, 0, 0), *even = set_of(0, 99, 2, 0), *low = set_of(0, 3, 1, 0);
	struct fid_mc *group;
	OK(fi_av_set_insert(set, 3));
	OK(fi_av_set_insert(set, 1));
	IS(fi_av_set_insert(set, 1), -FI_EINVAL);
	IS(fi_av_set_insert(set, RANKS), -FI_EINVAL);
	OK(fi_av_set_union(set, even));
	OK(fi_av_set_union(set, set));
	OK(fi_av_set_intersect(set, low));
	OK(fi_av_set_diff(low, even));
	OK(fi_av_set_remove(low, 3));
	IS(fi_av_set_remove(low, 3), -FI_EINVAL);
	OK(fi_av_set_diff(set, low));
	OK(fi_close(&even->fid));

	int is_member = rank != 1 && rank != 4;
	if (!is_member)
		IS(fi_join_collective(ep, NONE, set, 0, &group, NULL), -FI_EINVAL);
	group = join(set, fi_mc_addr(world));
	if (is_member) {
		every_call(group, (int[]){ 3, 0, 2 }, 3, 5);
		IS(fi_broadcast(ep, out, 1, NULL, fi_mc_addr(group), 1, FI_UINT64, END), -FI_EINVAL);
	} else {
		IS(fi_barrier(ep, fi_mc_addr(group), NULL), -FI_EINVAL);
	}
	OK(fi_close(&group->fid));
	if (rank != 1) {
		OK(fi_close(&low->fid));
		return;
	}
	group = join(low, NONE);
	every_call(group, (int[]){ 1 }, 1, 5);
	OK(fi_close(&group->fid));
}

/* Two groups of the same members take their calls in either order, and these need no read of a queue. */
static void many_at_once(struct fid_mc *world)
{
	enum { CALLS = 50 };
	struct fid_mc *groups[2] = { world, join_all() };
	double given[2][CALLS], greatest[2][CALLS];
	uint64_t before = fi_cntr_read(counter);
	for (int turn = 0; turn < 2; turn++)
		for (int call = 0, which = (turn + rank) % 2; call < CALLS; call++) {
			given[which][call] = rank + 0.5 * which + 10 * call;
			OK(fi_allreduce(ep, &given[which][call], 1, NULL, &greatest[which][call], NULL,
					fi_mc_addr(groups[which]), FI_DOUBLE, FI_MAX, 0, NULL));
		}
	if (rank == 0)
		meet();
	OK(fi_cntr_wait(counter, before + 2 * CALLS, PATIENCE));
	if (rank != 0)
		meet();
	for (int at = 0; at < 2 * CALLS; at++)
		IS(greatest[at % 2][at / 2] == RANKS - 1 + 0.5 * (at % 2) + 10 * (at / 2), 1);
	IS(fi_cq_read(cq, out, 1), -FI_EAGAIN);
	OK(fi_close(&groups[1]->fid));
}

static void refusals(struct fid_mc *world)
{
	struct fi_collective_attr attr = { .op = FI_SUM, .datatype = FI_FLOAT };
	struct fid_av_set *set;
	fi_addr_t to = fi_mc_addr(world);
	size_t count = 1;
	OK(fi_query_collective(domain, FI_REDUCE_SCATTER, &attr, 0));
	IS(attr.datatype_attr.size == sizeof(float) && attr.max_members >= RANKS, 1);
	IS(fi_allreduce(ep, in, attr.datatype_attr.count + 1, NULL, out, NULL, to, FI_FLOAT, FI_SUM, END), -FI_EMSGSIZE);
	attr.op = FI_BOR;
	IS(fi_query_collective(domain, FI_ALLREDUCE, &attr, 0), -FI_EOPNOTSUPP);
	attr.datatype = FI_LONG_DOUBLE_COMPLEX;
	OK(fi_query_collective(domain, FI_GATHER, &attr, 0));
	IS(attr.datatype_attr.size, 2 * sizeof(long double));
	IS(fi_allreduce(ep, ARRAYS, FI_FLOAT, FI_BOR, END), -FI_EOPNOTSUPP);
	IS(fi_allgather(ep, ARRAYS, FI_VOID, END), -FI_EOPNOTSUPP);
	IS(fi_allgather(ep, ARRAYS, FI_UINT8, FI_TRIGGER, NULL), -FI_EBADFLAGS);
	IS(fi_allgather(ep, in, 1, NULL, NULL, NULL, to, FI_UINT8, END), -FI_EINVAL);
	IS(fi_barrier(ep, 0, NULL), -FI_EINVAL);
	IS(fi_av_set(av, &(struct fi_av_set_attr){ .end_addr = 3 }, &set, NULL), -FI_EINVAL);
	IS(fi_close(&ep->fid), -FI_EBUSY);
}

/* A failure ends a group on all its members, and may take a slower member's last call with it. So they meet first. */
static void disagreement(void)
{
	struct fid_mc *group = join_all();
	fi_addr_t to = fi_mc_addr(group);
	size_t count = rank == 2 ? LONG : 1;
	meet();
	OK(fi_allreduce(ep, ARRAYS, FI_UINT64, FI_SUM, END));
	failure(FI_EINVAL, "other arguments");
	OK(fi_barrier(ep, to, out));
	failure(FI_EINVAL, "other arguments");
	OK(fi_close(&group->fid));
}

/* Rank 1 never calls, so only the close of rank 0 can end the others' calls. */
static void close_during_a_call(void)
{
	struct fid_mc *group = join_all();
	fi_addr_t to = fi_mc_addr(group);
	size_t count = LONG;
	meet();
	if (rank != 1)
		OK(fi_alltoall(ep, ARRAYS, FI_UINT64, END));
	if (rank == 0) {
		OK(fi_close(&group->fid));
		failure(FI_ECANCELED, "closed");
	} else if (rank != 1) {
		failure(FI_ECONNRESET, port_of(0));
	}
	meet();
	if (rank != 0)
		OK(fi_close(&group->fid));
}

static void death(struct fid_mc *world)
{
	struct fid_mc *idle = join_all(), *group;
	struct fi_eq_err_entry error = { 0 };
	uint32_t event;
	fi_addr_t to = fi_mc_addr(world);
	size_t count = LONG;
	uint64_t errors = fi_cntr_readerr(counter);
	if (rank != VICTIM)
		OK(fi_allreduce(ep, ARRAYS, FI_UINT64, FI_SUM, END));
	meet();
	if (rank == VICTIM)
		raise(SIGKILL);
	failure(FI_ECONNRESET, port_of(VICTIM));
	OK(fi_broadcast(ep, out, 1, NULL, fi_mc_addr(idle), VICTIM, FI_UINT64, END));
	failure(FI_ECONNRESET, port_of(VICTIM));
	IS(fi_cntr_readerr(counter), errors + 2);
	OK(fi_close(&idle->fid));

	struct fid_av_set *set = set_of(0, RANKS - 1, 1, 0);
	OK(fi_av_set_remove(set, VICTIM));
	struct fid_mc *rest = join(set, NONE);
	every_call(rest, (int[]){ 0, 1, 2, 4 }, RANKS - 1, 3);
	OK(fi_close(&rest->fid));

	/* Between two members each sends to the other, which shows at once that nobody listens. */
	set = set_of(rank, rank, 1, 0);
	OK(fi_av_set_insert(set, VICTIM));
	OK(fi_join_collective(ep, NONE, set, 0, &group, out));
	IS(fi_eq_sread(eq, &event, &error, sizeof error, PATIENCE, 0), -FI_EAVAIL);
	IS(fi_eq_readerr(eq, &error, 0), sizeof error);
	IS(error.err == FI_ECONNRESET && error.fid == &group->fid && error.context == out, 1);
	OK(fi_close(&group->fid));
	OK(fi_close(&set->fid));
}

static void member(void)
{
	char rooms[2][8];
	start();
	OK(fi_recv(ep, rooms[0], 8, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_trecv(ep, rooms[1], 8, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, NULL));
	struct fid_mc *world = join_all();
	for (size_t *count = (size_t[]){ 0, 1, 777, LONG, -1 }; *count != -1; count++)
		every_call(world, (int[]){ 0, 1, 2, 3, 4 }, RANKS, *count);
	subgroups(world);
	many_at_once(world);
	refusals(world);
	disagreement();
	close_during_a_call();
	death(world);
	IS(fi_cq_read(receives, out, 1), -FI_EAGAIN);
	struct fid *all[] = { &world->fid, &ep->fid, &counter->fid, &receives->fid, &cq->fid,
			      &av->fid, &eq->fid, &domain->fid, &fabric->fid };
	for (size_t each = 0; each < sizeof all / sizeof *all; each++)
		OK(fi_close(all[each]));
	fi_freeinfo(info);
}

int main(void)
{
	pthread_barrierattr_t attr;
	pid_t victim = 0;
	shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	OK(pthread_barrierattr_init(&attr) || pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED));
	OK(pthread_barrier_init(&shared->all, &attr, RANKS));
	for (rank = 0; rank < RANKS; rank++) {
		pid_t child = fork();
		if (child == 0) {
			OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
			member();
			return 0;
		}
		victim = rank == VICTIM ? child : victim;
	}
	for (int left = RANKS, status; left > 0; left--) {
		int expected = wait(&status) == victim ? SIGKILL : 0;
		IS(status, expected);
	}
	printf("every collective call passed under libfabric %u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
	return 0;
}
