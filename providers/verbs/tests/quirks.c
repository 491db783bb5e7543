/* Preloaded in a guest, this gives Soft-RoCE the limits of other adapters, and counts what a program asks of it.
 *
 * FERROFAB_TEST_QUIRKS lists any of:
 *   small_inline   A queue pair with over 96 inline bytes is refused, and errno is left alone.
 *   no_srq         There are no shared receive queues.
 *   forced_access  Every queue pair has remote access.
 *   iwarp          The last two, and iWARP's rules. A program that breaks one is aborted.
 *   report         The counts are printed at exit.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEXT(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))
#define COUNT(counter, amount) __atomic_fetch_add(&(counter), amount, __ATOMIC_RELAXED)

/* Tests read these. */
long quirks_registrations, quirks_relaxed, quirks_service_level;
static long doorbells, requests, signalled, sent_bytes, rdma_bytes;

static bool small_inline, no_srq, forced_access, iwarp, report;
static struct ibv_context_ops device_ops;

/* By number. Soft-RoCE's numbers are small. */
static struct pair {
	struct ibv_qp *qp;
	struct rdma_cm_id *dialler;
	bool must_listen;
} pairs[1 << 20];
static bool remotely_writable[1 << 24];

__attribute__((constructor)) static void start(void)
{
	const char *wanted = getenv("FERROFAB_TEST_QUIRKS") ?: "";
	iwarp = strstr(wanted, "iwarp");
	small_inline = strstr(wanted, "small_inline");
	no_srq = iwarp || strstr(wanted, "no_srq");
	forced_access = iwarp || strstr(wanted, "forced_access");
	report = strstr(wanted, "report");
}

__attribute__((destructor)) static void finish(void)
{
	if (report && requests)
		fprintf(stderr, "quirks: registrations=%ld doorbells=%ld requests=%ld signalled=%ld sent=%ld rdma=%ld\n",
			quirks_registrations, doorbells, requests, signalled, sent_bytes, rdma_bytes);
}

static void rule(bool kept, const char *what)
{
	if (iwarp && !kept) {
		fprintf(stderr, "quirks: iWARP forbids %s\n", what);
		abort();
	}
}

/* ferrofab looks its functions up in librdmacm, which would pass these by. This library depends on that one. */
void *dlopen(const char *file, int flags)
{
	Dl_info self;
	if (file && !strcmp(file, "librdmacm.so.1") && dladdr(start, &self))
		file = self.dli_fname;
	return NEXT(dlopen)(file, flags);
}

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = NEXT(ibv_get_device_list)(count);
	for (struct ibv_device **each = list; iwarp && each && *each; each++)
		(*each)->transport_type = IBV_TRANSPORT_IWARP;
	return list;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
	int status = NEXT(ibv_query_device)(context, limits);
	if (no_srq)
		limits->max_srq = limits->max_srq_wr = limits->max_srq_sge = 0;
	if (iwarp)
		limits->atomic_cap = IBV_ATOMIC_NONE;
	return status;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted)
{
	if (!no_srq)
		return NEXT(ibv_create_srq)(pd, wanted);
	errno = EOPNOTSUPP;
	return NULL;
}

/* Every way to register ends in this call of the driver's. */
int ibv_cmd_reg_mr(void *pd, void *address, size_t len, uint64_t iova, int access, struct ibv_mr *mr, void *command,
		   size_t command_len, void *response, size_t response_len)
{
	int status = NEXT(ibv_cmd_reg_mr)(pd, address, len, iova, access, mr, command, command_len, response, response_len);
	COUNT(quirks_registrations, 1);
	COUNT(quirks_relaxed, !!(access & IBV_ACCESS_RELAXED_ORDERING));
	if (!status)
		remotely_writable[mr->lkey >> 8] = access & IBV_ACCESS_REMOTE_WRITE;
	return status;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	COUNT(doorbells, 1);
	for (struct ibv_send_wr *each = first; each; each = each->next) {
		bool reads = each->opcode == IBV_WR_RDMA_READ, rdma = reads || each->opcode == IBV_WR_RDMA_WRITE;
		rule(rdma || each->opcode == IBV_WR_SEND, "immediate data and atomics");
		rule(!pairs[qp->qp_num].must_listen, "the accepting side to send first");
		rule(!reads || (each->num_sge == 1 && remotely_writable[each->sg_list->lkey >> 8]),
		     "a read into memory that peers may not write");
		COUNT(requests, 1);
		COUNT(signalled, !!(each->send_flags & IBV_SEND_SIGNALED));
		for (int part = 0; part < each->num_sge; part++)
			COUNT(*(rdma ? &rdma_bytes : &sent_bytes), each->sg_list[part].length);
	}
	return device_ops.post_send(qp, first, refused);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *entries)
{
	int count = device_ops.poll_cq(cq, most, entries);
	for (int at = 0; at < count; at++) {
		rule(entries[at].status != IBV_WC_RNR_RETRY_EXC_ERR, "a send that finds no buffer");
		pairs[entries[at].qp_num].must_listen = false;
	}
	return count;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	if (small_inline && wanted->cap.max_inline_data > 96)
		return NULL;
	struct ibv_qp *qp = NEXT(ibv_create_qp)(pd, wanted);
	if (!qp)
		return NULL;
	pairs[qp->qp_num] = (struct pair){ .qp = qp };
	struct ibv_context_ops *ops = &pd->context->ops;
	if (ops->post_send != post_send) {
		device_ops = *ops;
		ops->post_send = post_send;
		ops->poll_cq = poll_cq;
	}
	return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	rule(attributes->qp_state != IBV_QPS_RTS, "a program to start its own queue pair");
	if (forced_access)
		attributes->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	if (mask & IBV_QP_AV)
		quirks_service_level = attributes->ah_attr.sl;
	return NEXT(ibv_modify_qp)(qp, attributes, mask);
}

/* On iWARP the kernel does this, and a peer that is not ready gets no second try. */
static int start_pair(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_RTR; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attributes = { .qp_state = state };
		int mask;
		if (rdma_init_qp_attr(id, &attributes, &mask))
			return -1;
		attributes.rnr_retry = 0;
		if ((errno = NEXT(ibv_modify_qp)(qp, &attributes, mask)))
			return -1;
	}
	return 0;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *terms)
{
	struct pair *pair = &pairs[terms->qp_num];
	rule(pair->qp && pair->qp->state == IBV_QPS_INIT && !pair->dialler, "a request without a new queue pair");
	pair->dialler = id;
	if (iwarp)
		id->context = pair;
	return NEXT(rdma_connect)(id, terms);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *terms)
{
	pairs[terms->qp_num].must_listen = iwarp;
	return iwarp && start_pair(id, pairs[terms->qp_num].qp) ? -1 : NEXT(rdma_accept)(id, terms);
}

int rdma_establish(struct rdma_cm_id *id)
{
	rule(false, "a third message of the set-up");
	return NEXT(rdma_establish)(id);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out)
{
	int status = NEXT(rdma_get_cm_event)(channel, out);
	struct rdma_cm_event *event = status || !iwarp ? NULL : *out;
	if (event && event->event == RDMA_CM_EVENT_REJECTED)
		event->status = -ECONNREFUSED;
	if (event && event->event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
		struct pair *pair = event->id->context;
		bool failed = start_pair(event->id, pair->qp) || NEXT(rdma_establish)(event->id);
		event->event = failed ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
	}
	return status;
}
