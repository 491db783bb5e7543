/* What MPI and fi_pingpong leave untried: refusals, error entries, formats, shared contexts and every atomic.
 * All endpoints are in one domain, on the best address that the transport offers. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(call, expected)                                                                      \
	do {                                                                                    \
		long got = (long) (call);                                                       \
		if (got != (long) (expected)) {                                                 \
			printf("line %d: %s is %ld, not %s\n", __LINE__, #call, got, #expected); \
			exit(1);                                                                \
		}                                                                               \
	} while (0)
#define OK(call) IS(call, 0)

enum { PATIENCE = 20000, ONE_SIDED = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;

static int ask(uint64_t caps, enum fi_ep_type type, int mr_mode, struct fi_info **found)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = caps, hints->ep_attr->type = type, hints->domain_attr->mr_mode = mr_mode;
	int status = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, found);
	fi_freeinfo(hints);
	return status;
}

static struct fid_cq *queue(enum fi_cq_format format)
{
	struct fid_cq *made;
	OK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = format, .wait_obj = FI_WAIT_FD }, &made, NULL));
	return made;
}

static void start(uint64_t caps, enum fi_ep_type type, int mr_mode)
{
	OK(ask(caps, type, mr_mode, &info));
	OK(strcmp(info->fabric_attr->prov_name, "ferrofab"));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	cq = queue(FI_CQ_FORMAT_TAGGED);
}

static void stop(void)
{
	IS(fi_close(&domain->fid), -FI_EBUSY);
	OK(fi_close(&cq->fid));
	OK(fi_close(&av->fid));
	OK(fi_close(&domain->fid));
	OK(fi_close(&fabric->fid));
	fi_freeinfo(info);
}

/* Sends are reported on `cq` only with FI_COMPLETION. */
static struct fid_ep *endpoint(struct fid_cq *receives, struct fid *extra, fi_addr_t *address)
{
	struct fid_ep *ep;
	char name[64];
	size_t len = 0;
	OK(fi_endpoint(domain, info, &ep, NULL));
	IS(fi_send(ep, "", 0, NULL, 0, NULL), -FI_EOPBADSTATE);
	IS(fi_enable(ep), -FI_ENOAV);
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_SELECTIVE_COMPLETION));
	OK(fi_ep_bind(ep, &receives->fid, FI_RECV));
	OK(extra ? fi_ep_bind(ep, extra, extra->fclass == FI_CLASS_EQ ? 0 : FI_READ | FI_WRITE) : 0);
	OK(fi_enable(ep));
	IS(fi_getname(&ep->fid, NULL, &len), -FI_ETOOSMALL);
	OK(fi_getname(&ep->fid, name, &len));
	IS(fi_av_insert(av, name, 1, address, 0, NULL), 1);
	return ep;
}

static struct fi_cq_tagged_entry success(void)
{
	struct fi_cq_tagged_entry entry;
	IS(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE), 1);
	return entry;
}

static struct fi_cq_err_entry failure(int expected, const char *cause)
{
	struct { struct fi_cq_err_entry entry; long after; } guarded = { .after = 7 };
	struct fi_cq_tagged_entry entry;
	char text[200];
	IS(fi_cq_sread(cq, &entry, 1, NULL, PATIENCE), -FI_EAVAIL);
	IS(fi_cq_readerr(cq, &guarded.entry, 0), 1);
	IS(guarded.entry.err, expected);
	IS(guarded.after, 7);
	IS(!strstr(fi_cq_strerror(cq, guarded.entry.prov_errno, guarded.entry.err_data, text, sizeof text), cause), 0);
	return guarded.entry;
}

static void refusals(void)
{
	struct fi_info *none;
	struct fid_ep *scalable;
	struct fid_mr *mr, *again;
	struct fi_cq_tagged_entry entry;
	static char bytes[1 << 20];
	fi_addr_t self, gone;
	IS(ask(FI_MSG | FI_MULTICAST, FI_EP_DGRAM, 0, &none), -FI_ENODATA);
	IS(ask(FI_MSG | FI_NAMED_RX_CTX | FI_SOURCE, FI_EP_RDM, 0, &none), -FI_ENODATA);
	start(FI_TAGGED | FI_MSG | FI_RMA, FI_EP_RDM, 0);
	struct fid_ep *ep = endpoint(cq, NULL, &self), *other = endpoint(cq, NULL, &gone);
	IS(fi_scalable_ep(domain, info, &scalable, NULL), -FI_ENOSYS);
	IS(fi_barrier(ep, 0, NULL), -FI_ENOSYS);
	IS(fi_send(ep, NULL, 8, NULL, self, NULL), -FI_EINVAL);
	IS(fi_send(ep, bytes, 8, NULL, 99, NULL), -FI_EINVAL);
	IS(fi_send(ep, bytes, 8, NULL, FI_ADDR_UNSPEC, NULL), -FI_EINVAL);
	IS(fi_sendmsg(ep, NULL, 0), -FI_EINVAL);
	IS(fi_sendmsg(ep, &(struct fi_msg){ .addr = self }, FI_MULTICAST), -FI_EBADFLAGS);
	IS(fi_inject(ep, bytes, sizeof bytes, self), -FI_EMSGSIZE);
	IS(fi_ep_bind(ep, &av->fid, 0), -FI_EOPBADSTATE);
	IS(fi_mr_reg(domain, NULL, 8, FI_REMOTE_READ, 0, 1, 0, &mr, NULL), -FI_EINVAL);
	OK(fi_mr_reg(domain, bytes, 8, FI_REMOTE_READ, 0, 1, 0, &mr, NULL));
	IS(fi_mr_reg(domain, bytes, 8, FI_REMOTE_READ, 0, 1, 0, &again, NULL), -FI_ENOKEY);

	OK(fi_write(ep, bytes, 8, NULL, self, 0, 1, bytes));
	IS(failure(FI_EACCES, "does not give that right").op_context, bytes);
	OK(fi_trecv(ep, bytes, 2, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, NULL));
	OK(fi_tsenddata(ep, "hello", 5, NULL, 6, self, 7, NULL));
	struct fi_cq_err_entry cut = failure(FI_ETRUNC, "shorter than the message");
	IS(cut.len == 2 && cut.olen == 3 && cut.data == 6 && cut.tag == 7, 1);

	/* Closing discards what was posted, and a send to the closed endpoint says why it fails. */
	OK(fi_recv(other, bytes, 8, NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_close(&other->fid));
	IS(fi_cq_read(cq, &entry, 1), -FI_EAGAIN);
	OK(fi_send(ep, bytes, 8, NULL, gone, NULL));
	failure(FI_ECONNREFUSED, "(peer ");
	OK(fi_close(&mr->fid));
	OK(fi_close(&ep->fid));
	stop();
}

static void formats(void)
{
	static const size_t words[] = { 0, 1, 3, 5, 6 };
	start(FI_TAGGED | FI_SOURCE, FI_EP_RDM, 0);
	for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
		struct fid_cq *own = queue(format);
		struct pollfd readable = { .events = POLLIN };
		uint64_t entry[7] = { 0 };
		fi_addr_t self, source;
		char room[8] = "";
		struct fid_ep *ep = endpoint(own, NULL, &self);
		OK(fi_control(&own->fid, FI_GETWAIT, &readable.fd));
		OK(fi_trecv(ep, room, sizeof room, NULL, FI_ADDR_UNSPEC, 9, 0, &entry));
		OK(fi_tsendv(ep, (struct iovec[]){ { "ab", 2 }, { "c", 1 } }, NULL, 2, self, 9, NULL));
		while (fi_cq_readfrom(own, entry, 1, &source) == -FI_EAGAIN)
			if (fi_trywait(fabric, (struct fid *[]){ &own->fid }, 1) == 0)
				IS(poll(&readable, 1, PATIENCE), 1);
		uint64_t whole[7] = { (uintptr_t) &entry, FI_TAGGED | FI_RECV, 3, (uintptr_t) room, 0, 9 };
		for (size_t word = 0; word < 7; word++)
			IS(entry[word], word < words[format] ? whole[word] : 0);
		IS(source, self);
		OK(strcmp(room, "abc"));
		IS(fi_close(&own->fid), -FI_EBUSY);
		OK(fi_close(&ep->fid));
		OK(fi_close(&own->fid));
	}
	stop();
}

/* What the manual says is ignored may point anywhere. */
static void ignored_pointers(void)
{
	void *nowhere = (void *) 8;
	fi_addr_t self;
	start(FI_TAGGED, FI_EP_RDM, 0);
	struct fid_ep *ep = endpoint(cq, NULL, &self);
	struct fi_msg_tagged discard = { .msg_iov = nowhere, .iov_count = 1, .addr = FI_ADDR_UNSPEC, .tag = 1 };
	OK(fi_trecvmsg(ep, &discard, FI_PEEK | FI_DISCARD));
	failure(FI_ENOMSG, "");
	for (size_t count = 1; count <= 2; count++) {
		char room[2];
		OK(fi_trecv(ep, room, sizeof room, nowhere, FI_ADDR_UNSPEC, 2, 0, NULL));
		OK(fi_tsendv(ep, (struct iovec[]){ { "a", 1 }, { "b", 1 } }, nowhere, count, self, 2, NULL));
		IS(success().len, count);
	}
	OK(fi_close(&ep->fid));
	stop();
}

static void shared_multi_receive(void)
{
	struct fid_ep *srx, *eps[2];
	fi_addr_t addresses[2];
	char room[8];
	size_t least = 1;
	start(FI_MSG | FI_MULTI_RECV, FI_EP_RDM, 0);
	OK(fi_srx_context(domain, info->rx_attr, &srx, NULL));
	OK(fi_setopt(&srx->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
	struct fi_msg whole = { .msg_iov = &(struct iovec){ room, 8 }, .iov_count = 1, .addr = FI_ADDR_UNSPEC };
	OK(fi_recvmsg(srx, &whole, FI_MULTI_RECV));
	for (int i = 0; i < 2; i++) {
		eps[i] = endpoint(cq, &srx->fid, &addresses[i]);
		OK(fi_send(eps[0], "abcdefgh" + 4 * i, 4, NULL, addresses[i], NULL));
		IS(success().buf, room + 4 * i);
	}
	IS(success().flags, FI_MULTI_RECV);
	OK(memcmp(room, "abcdefgh", 8));
	OK(fi_close(&eps[0]->fid));
	OK(fi_close(&eps[1]->fid));
	OK(fi_close(&srx->fid));
	stop();
}

/* A source counts on a shared context, even before it has an endpoint, and whichever endpoint its message comes through. */
static void shared_directed(void)
{
	struct fid_ep *srx, *eps[4];
	fi_addr_t addresses[4];
	char rooms[2];
	start(FI_TAGGED | FI_DIRECTED_RECV, FI_EP_RDM, 0);
	for (int i = 0; i < 2; i++)
		eps[i] = endpoint(cq, NULL, &addresses[i]);
	OK(fi_srx_context(domain, info->rx_attr, &srx, NULL));
	OK(fi_trecv(srx, rooms, 1, NULL, 99, 7, 0, NULL));
	OK(fi_trecv(srx, rooms, 1, NULL, addresses[1], 7, 0, NULL));
	for (int i = 2; i < 4; i++)
		eps[i] = endpoint(cq, &srx->fid, &addresses[i]);
	IS(fi_cq_readerr(cq, &(struct fi_cq_err_entry){ 0 }, 0), 1);
	struct iovec other = { "a", 1 };
	OK(fi_tsendmsg(eps[0], &(struct fi_msg_tagged){ &other, NULL, 1, addresses[3], 7 }, FI_COMPLETION | FI_DELIVERY_COMPLETE));
	IS(success().flags, FI_SEND | FI_TAGGED);
	OK(fi_tsend(eps[1], "b", 1, NULL, addresses[3], 7, NULL));
	IS(success().buf, rooms);
	OK(fi_trecvmsg(srx, &(struct fi_msg_tagged){ .addr = addresses[1], .tag = 7 }, FI_PEEK));
	failure(FI_ENOMSG, "");
	OK(fi_trecv(srx, rooms + 1, 1, NULL, addresses[0], 7, 0, NULL));
	IS(success().buf, rooms + 1);
	OK(memcmp(rooms, "ba", 2));

	/* It outlives the endpoint that watched its source, and can be cancelled once that source has closed. */
	for (int i = 0; i < 2; i++)
		OK(fi_trecv(srx, rooms, 1, NULL, addresses[1], 7, 0, rooms + i));
	OK(fi_close(&eps[2]->fid));
	OK(fi_tsend(eps[1], "c", 1, NULL, addresses[3], 7, NULL));
	IS(success().op_context, rooms);
	OK(fi_close(&eps[1]->fid));
	IS(fi_cq_sread(cq, &(struct fi_cq_tagged_entry){ 0 }, 1, NULL, 100), -FI_EAGAIN);
	OK(fi_cancel(&srx->fid, rooms + 1));
	IS(failure(FI_ECANCELED, "").op_context, rooms + 1);
	OK(fi_close(&eps[0]->fid));
	OK(fi_close(&eps[3]->fid));
	OK(fi_close(&srx->fid));
	stop();
}

/* Each valid pair of datatype and operation is offered and is applied. */
static void atomics(void)
{
	enum { DIFFERENCE = 19 };
	struct fid_cntr *counter;
	struct fid_mr *mr;
	fi_addr_t self;
	uint64_t target, zero = 0, fetched, done = 0;
	size_t count;
	start(FI_ATOMIC, FI_EP_RDM, 0);
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &counter, NULL));
	struct fid_ep *ep = endpoint(cq, &counter->fid, &self);
	OK(fi_mr_reg(domain, &target, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 5, 0, &mr, NULL));
	for (int type = FI_INT8; type <= FI_DOUBLE; type++) {
		size_t size = type >= FI_FLOAT ? 4 << (type - FI_FLOAT) : 1 << type / 2;
		for (int op = FI_MIN; op <= DIFFERENCE; op++) {
			int compares = op >= FI_CSWAP && op <= FI_MSWAP;
			int valid = type < FI_FLOAT || (op != FI_BOR && op != FI_BAND && op != FI_BXOR && op != FI_MSWAP);
			IS(!fi_atomicvalid(ep, type, op, &count), valid && !compares && op != FI_ATOMIC_READ);
			IS(!fi_fetch_atomicvalid(ep, type, op, &count), valid && !compares);
			IS(!fi_compare_atomicvalid(ep, type, op, &count), valid && compares);
			target = 0x0101010101010101, fetched = 0;
			IS(compares ? fi_compare_atomic(ep, &zero, 1, NULL, &zero, NULL, &fetched, NULL, self, 0, 5, type, op, NULL)
				    : fi_fetch_atomic(ep, &zero, 1, NULL, &fetched, NULL, self, 0, 5, type, op, NULL),
			   valid ? 0 : -FI_EOPNOTSUPP);
			OK(fi_cntr_wait(counter, done += valid, PATIENCE));
			IS(fetched, valid ? 0x0101010101010101 >> (64 - 8 * size) : 0);
		}
	}
	IS(fi_atomicvalid(ep, FI_FLOAT_COMPLEX, FI_SUM, &count), -FI_EOPNOTSUPP);
	target = 50;
	OK(fi_inject_atomic(ep, &(uint64_t){ 8 }, 1, self, 0, 5, FI_UINT64, DIFFERENCE));
	OK(fi_cntr_wait(counter, ++done, PATIENCE));
	IS(target, 42);
	IS(fi_cntr_wait(counter, done + 1, 0), -FI_ETIMEDOUT);
	OK(fi_close(&mr->fid));
	OK(fi_mr_reg(domain, &target, 8, FI_REMOTE_READ, 0, 5, 0, &mr, NULL));
	OK(fi_fetch_atomic(ep, &zero, 1, NULL, &fetched, NULL, self, 0, 5, FI_UINT64, FI_ATOMIC_READ, NULL));
	OK(fi_cntr_wait(counter, ++done, PATIENCE));
	IS(fetched, 42);
	OK(fi_close(&mr->fid));
	OK(fi_close(&ep->fid));
	OK(fi_close(&counter->fid));
	stop();
}

static void *wait_for_one(void *unused)
{
	struct fi_cq_tagged_entry entry;
	IS(fi_cq_sread(cq, &entry, 1, NULL, -1), 1);
	return unused;
}

/* The thread that wakes first takes both messages from the library. */
static void two_sleepers(void)
{
	fi_addr_t self, other;
	pthread_t threads[2];
	start(FI_MSG, FI_EP_RDM, 0);
	struct fid_cq *idle = queue(FI_CQ_FORMAT_CONTEXT);
	struct fid_ep *receiver = endpoint(cq, NULL, &self), *sender = endpoint(idle, NULL, &other);
	for (int round = 0; round < 5; round++) {
		for (int i = 0; i < 2; i++) {
			OK(fi_recv(receiver, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
			OK(pthread_create(&threads[i], NULL, wait_for_one, NULL));
		}
		usleep(20000);
		OK(fi_sendmsg(sender, &(struct fi_msg){ .addr = self }, FI_MORE));
		OK(fi_sendmsg(sender, &(struct fi_msg){ .addr = self }, 0));
		for (int i = 0; i < 2; i++)
			OK(pthread_join(threads[i], NULL));
	}
	OK(fi_close(&sender->fid));
	OK(fi_close(&receiver->fid));
	OK(fi_close(&idle->fid));
	stop();
}

/* With an RDMA port this is the device's own write and read, by virtual address. */
static void rma(void)
{
	static char local[300000], remote[sizeof local];
	struct fid_mr *mine, *theirs;
	fi_addr_t self;
	start(FI_RMA, FI_EP_RDM, ONE_SIDED);
	IS(info->domain_attr->mr_mode, getenv("FERROFAB_TEST_RDMA") ? ONE_SIDED : 0);
	struct fid_ep *ep = endpoint(cq, NULL, &self);
	OK(fi_control(&ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_COMPLETION }));
	OK(fi_mr_reg(domain, local, sizeof local, FI_READ | FI_WRITE, 0, 0, 0, &mine, NULL));
	OK(fi_mr_reg(domain, remote, sizeof remote, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 3, 0, &theirs, NULL));
	uint64_t base = info->domain_attr->mr_mode ? (uintptr_t) remote : 0;
	memset(local, 'x', sizeof local);
	OK(fi_write(ep, local, sizeof local - 1, fi_mr_desc(mine), self, base + 1, fi_mr_key(theirs), NULL));
	IS(success().flags, FI_RMA | FI_WRITE);
	OK(fi_read(ep, local, sizeof local, fi_mr_desc(mine), self, base, fi_mr_key(theirs), NULL));
	IS(success().flags, FI_RMA | FI_READ);
	IS(local[0] == 0 && local[1] == 'x' && remote[sizeof remote - 1] == 'x', 1);
	OK(fi_close(&ep->fid));
	OK(fi_close(&mine->fid));
	OK(fi_close(&theirs->fid));
	stop();
}

static struct fi_eq_cm_entry event(struct fid_eq *eq, uint32_t expected)
{
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	IS(fi_eq_sread(eq, &kind, &entry, sizeof entry, PATIENCE, 0), sizeof entry);
	IS(kind, expected);
	return entry;
}

/* A peer that closes in good order leaves receives posted, and they can still be cancelled. */
static void orderly_close(void)
{
	struct fid_eq *eq;
	struct fid_pep *pep;
	struct fid_ep *eps[2];
	struct sockaddr_in6 name;
	struct fi_cq_tagged_entry entry;
	size_t len = sizeof name;
	char rooms[2];
	start(FI_MSG, FI_EP_MSG, 0);
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_passive_ep(fabric, info, &pep, NULL));
	IS(fi_listen(pep), -FI_ENOEQ);
	OK(fi_pep_bind(pep, &eq->fid, 0));
	OK(fi_listen(pep));
	OK(fi_getname(&pep->fid, &name, &len));
	for (int side = 0; side < 2; side++) {
		struct fi_info *own = side ? event(eq, FI_CONNREQ).info : fi_dupinfo(info);
		OK(fi_endpoint(domain, own, &eps[side], NULL));
		OK(fi_ep_bind(eps[side], &eq->fid, 0));
		OK(fi_ep_bind(eps[side], &cq->fid, FI_TRANSMIT | FI_RECV));
		OK(side ? fi_accept(eps[1], NULL, 0) : fi_connect(eps[0], &name, NULL, 0));
		IS(fi_reject(pep, own->handle, NULL, 0), -FI_EINVAL);
		fi_freeinfo(own);
	}
	event(eq, FI_CONNECTED), event(eq, FI_CONNECTED);
	OK(fi_recv(eps[0], &rooms[0], 1, NULL, 0, &rooms[0]));
	OK(fi_close(&eps[1]->fid));
	IS(event(eq, FI_SHUTDOWN).fid, &eps[0]->fid);
	OK(fi_recv(eps[0], &rooms[1], 1, NULL, 0, &rooms[1]));
	IS(fi_cq_read(cq, &entry, 1), -FI_EAGAIN);
	for (int i = 0; i < 2; i++) {
		OK(fi_cancel(&eps[0]->fid, &rooms[i]));
		IS(failure(FI_ECANCELED, "").op_context, &rooms[i]);
	}
	OK(fi_close(&eps[0]->fid));
	OK(fi_close(&pep->fid));
	OK(fi_close(&eq->fid));
	stop();
}

/* An error entry that is used again still names the provider's buffer, which is no room of the caller's. */
static void rejections(void)
{
	static const char *const reasons[] = { "no", "no, and at greater length than before" };
	struct fi_eq_err_entry error = { 0 };
	struct fid_eq *eq;
	struct fid_pep *pep;
	struct sockaddr_in6 name;
	size_t len = sizeof name;
	start(FI_MSG, FI_EP_MSG, 0);
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_passive_ep(fabric, info, &pep, NULL));
	OK(fi_pep_bind(pep, &eq->fid, 0));
	OK(fi_listen(pep));
	OK(fi_getname(&pep->fid, &name, &len));
	for (int i = 0; i < 2; i++) {
		struct fid_ep *ep;
		struct fi_eq_cm_entry entry;
		uint32_t kind;
		OK(fi_endpoint(domain, info, &ep, NULL));
		OK(fi_ep_bind(ep, &eq->fid, 0));
		OK(fi_connect(ep, &name, NULL, 0));
		struct fi_info *request = event(eq, FI_CONNREQ).info;
		OK(fi_reject(pep, request->handle, reasons[i], strlen(reasons[i])));
		fi_freeinfo(request);
		IS(fi_eq_sread(eq, &kind, &entry, sizeof entry, PATIENCE, 0), -FI_EAVAIL);
		IS(fi_eq_readerr(eq, &error, 0), sizeof error);
		IS(error.err_data_size, strlen(reasons[i]));
		OK(memcmp(error.err_data, reasons[i], error.err_data_size));
		OK(fi_close(&ep->fid));
	}
	OK(fi_close(&pep->fid));
	OK(fi_close(&eq->fid));
	stop();
}

/* A table puts an address at the lowest unused index, in whatever order the others went. */
static void lowest_index(void)
{
	fi_addr_t index;
	start(FI_MSG, FI_EP_RDM, 0);
	struct sockaddr_in *address = info->src_addr;
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < 3; i++) {
			address->sin_port = htons(1 + i);
			IS(fi_av_insert(av, address, 1, &index, 0, NULL), 1);
			IS(index, i);
		}
		OK(fi_av_remove(av, &(fi_addr_t){ 1 }, 1, 0));
		OK(fi_av_remove(av, (fi_addr_t[]){ 0, 2 }, 2, 0));
	}
	stop();
}

/* A peek does not see what its own progress brings in, but the next one does. */
static void peek_looks_first(void)
{
	struct fi_msg_tagged wanted = { .addr = FI_ADDR_UNSPEC, .tag = 2 };
	fi_addr_t self, other;
	start(FI_TAGGED, FI_EP_RDM, 0);
	struct fid_ep *receiver = endpoint(cq, NULL, &self), *sender = endpoint(cq, NULL, &other);
	OK(fi_trecv(receiver, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	OK(fi_tsend(sender, NULL, 0, NULL, self, 1, NULL));
	success();
	OK(fi_tsend(sender, NULL, 0, NULL, self, 2, NULL));
	/* Nothing reads the queue meanwhile, so only the peeks progress. A claim can be finished once it has succeeded. */
	int peeks = 0;
	do {
		usleep(1000);
		IS(++peeks < PATIENCE, 1);
		OK(fi_trecvmsg(receiver, &wanted, FI_PEEK | FI_CLAIM));
	} while (fi_trecvmsg(receiver, &wanted, FI_CLAIM | FI_DISCARD));
	IS(peeks > 1, 1);
	OK(fi_close(&sender->fid));
	OK(fi_close(&receiver->fid));
	stop();
}

static void on_signal(int number)
{
}

/* These waits have no timeout, so only a signal can end them. */
static void signalled_waits(void)
{
	struct fi_cq_tagged_entry entry;
	struct fid_cntr *counter;
	struct fid_eq *eq;
	uint32_t kind;
	start(FI_MSG, FI_EP_RDM, 0);
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &counter, NULL));
	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_signal, .sa_flags = SA_RESTART }, NULL));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 10000 }, { 0, 10000 } }, NULL));
	IS(fi_cq_sread(cq, &entry, 1, NULL, -1), -FI_EAGAIN);
	IS(fi_eq_sread(eq, &kind, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
	IS(fi_cntr_wait(counter, 1, -1), -FI_EINTR);
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
	IS(fi_cntr_wait(counter, 1, 1), -FI_ETIMEDOUT);
	OK(fi_close(&counter->fid));
	OK(fi_close(&eq->fid));
	stop();
}

/* An endpoint in a domain of its own, which progresses only while its queue is read. */
struct stranger {
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct sockaddr_in6 name;
	size_t len;
};

/* Its address vector holds only `known`. */
static struct stranger stranger(struct fid_ep *known)
{
	struct stranger made = { .len = sizeof made.name };
	OK(fi_domain(fabric, info, &made.domain, NULL));
	OK(fi_av_open(made.domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &made.av, NULL));
	OK(fi_cq_open(made.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &made.cq, NULL));
	OK(fi_endpoint(made.domain, info, &made.ep, NULL));
	OK(fi_ep_bind(made.ep, &made.av->fid, 0));
	OK(fi_ep_bind(made.ep, &made.cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(made.ep));
	OK(fi_getname(&known->fid, &made.name, &made.len));
	IS(fi_av_insert(made.av, &made.name, 1, NULL, 0, NULL), 1);
	OK(fi_getname(&made.ep->fid, &made.name, &made.len));
	return made;
}

static void dismiss(struct stranger *gone)
{
	OK(fi_close(&gone->ep->fid));
	OK(fi_close(&gone->cq->fid));
	OK(fi_close(&gone->av->fid));
	OK(fi_close(&gone->domain->fid));
}

/* Has the stranger send "hi", and returns what the first read of `cq` that finds something does. */
static long greeting(struct stranger *from, struct fid_ep *to, char *room)
{
	struct fi_cq_tagged_entry entry;
	long found;
	OK(fi_recv(to, room, 3, NULL, FI_ADDR_UNSPEC, room));
	OK(fi_send(from->ep, "hi", 3, NULL, 0, NULL));
	for (int tries = 0; (found = fi_cq_sread(cq, &entry, 1, NULL, 1)) == -FI_EAGAIN; tries++) {
		fi_cq_read(from->cq, &entry, 1);
		IS(tries < PATIENCE, 1);
	}
	return found;
}

static void unknown_sender(void)
{
	struct fi_info *none;
	struct fi_eq_cm_entry *news = calloc(1, 100);
	struct fid_eq *eq;
	struct sockaddr_in6 own_room;
	fi_addr_t self, client;
	uint32_t kind;
	char room[3];
	IS(ask(FI_MSG | FI_SOURCE_ERR, FI_EP_RDM, 0, &none), -FI_ENODATA);
	setenv("FERROFAB_PLUGIN_PEER_EVENTS", "yes", 1);
	start(FI_MSG | FI_SOURCE | FI_SOURCE_ERR, FI_EP_RDM, 0);
	unsetenv("FERROFAB_PLUGIN_PEER_EVENTS");
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	struct fid_ep *server = endpoint(cq, &eq->fid, &self);
	struct stranger other = stranger(server);
	struct fi_cq_err_entry entries[2] = { { .err_data = &own_room, .err_data_size = sizeof own_room } };
	for (struct fi_cq_err_entry *entry = entries; entry < entries + 2; entry++) {
		IS(greeting(&other, server, room), -FI_EAVAIL);
		IS(fi_cq_readerr(cq, entry, 0), 1);
		IS(entry->err, FI_EADDRNOTAVAIL);
		IS(entry->op_context == room && entry->len == 3 && !strcmp(room, "hi"), 1);
		IS(entry->err_data_size, other.len);
		OK(memcmp(entry->err_data, &other.name, other.len));
	}
	IS(entries[0].err_data, &own_room);
	IS(fi_av_insert(av, entries[1].err_data, 1, &client, 0, NULL), 1);
	IS(greeting(&other, server, room), 1);

	dismiss(&other);
	IS(fi_eq_sread(eq, &kind, news, 100, PATIENCE, 0), sizeof *news + other.len);
	IS(kind == FI_SHUTDOWN && news->fid == &server->fid, 1);
	OK(memcmp(news->data, &other.name, other.len));
	free(news);
	OK(fi_close(&server->fid));
	OK(fi_close(&eq->fid));
	stop();
}

static void stuck_peer(void)
{
	static char reply[2 << 20];
	struct fi_cq_tagged_entry entry;
	fi_addr_t self, client;
	char room[3];
	setenv("FI_AV_REMOVE_CLEANUP", "1", 1);
	setenv("FERROFAB_CLOSE_TIMEOUT", "50ms", 1);
	start(FI_MSG, FI_EP_RDM, 0);
	unsetenv("FI_AV_REMOVE_CLEANUP");
	unsetenv("FERROFAB_CLOSE_TIMEOUT");
	struct fid_ep *server = endpoint(cq, NULL, &self);
	struct stranger stuck = stranger(server), other = stranger(server);
	IS(greeting(&stuck, server, room), 1);
	IS(fi_av_insert(av, &stuck.name, 1, &client, 0, NULL), 1);
	for (int removed = 0; removed < 2; removed++) {
		OK(fi_send(server, reply, sizeof reply, NULL, client, reply));
		IS(fi_cq_sread(cq, &entry, 1, NULL, 10), -FI_EAGAIN);
		OK(removed ? fi_av_remove(av, &client, 1, 0) : fi_cancel(&server->fid, reply));
		IS(failure(FI_ECANCELED, removed ? "aborted" : "cancel").op_context, reply);
	}

	/* An inject behind a fence never leaves for a peer that is stuck, and the close says so. */
	IS(greeting(&other, server, room), 1);
	IS(fi_av_insert(av, &other.name, 1, &client, 0, NULL), 1);
	OK(fi_send(server, reply, sizeof reply, NULL, client, reply));
	OK(fi_sendmsg(server, &(struct fi_msg){ .addr = client }, FI_FENCE));
	OK(fi_inject(server, "lost", 4, client));
	IS(fi_close(&server->fid), -FI_ETIMEDOUT);
	dismiss(&stuck);
	dismiss(&other);
	stop();
}

static void receive_outlasts_restart(void)
{
	struct sockaddr_in6 name;
	struct fi_cq_tagged_entry entry;
	size_t len = sizeof name;
	fi_addr_t self, client, again;
	char room[2];
	start(FI_MSG | FI_DIRECTED_RECV, FI_EP_RDM, 0);
	struct fid_ep *server = endpoint(cq, NULL, &self), *first = endpoint(cq, NULL, &client);
	OK(fi_recv(server, &room[0], 1, NULL, client, &room[0]));
	OK(fi_recv(server, &room[1], 1, NULL, client, &room[1]));
	OK(fi_send(first, "a", 1, NULL, self, NULL));
	IS(success().op_context, &room[0]);
	OK(fi_getname(&first->fid, &name, &len));
	OK(fi_close(&first->fid));
	IS(fi_cq_sread(cq, &entry, 1, NULL, 50), -FI_EAGAIN);
	memcpy(info->src_addr, &name, len);
	struct fid_ep *second = endpoint(cq, NULL, &again);
	IS(again, client);
	OK(fi_send(second, "b", 1, NULL, self, NULL));
	IS(success().op_context, &room[1]);
	OK(memcmp(room, "ab", 2));
	OK(fi_close(&second->fid));
	OK(fi_close(&server->fid));
	stop();
}

static void datagrams(void)
{
	fi_addr_t self;
	char room[2];
	struct iovec part = { room, sizeof room };
	start(FI_MSG, FI_EP_DGRAM, 0);
	struct fid_ep *ep = endpoint(cq, NULL, &self);
	IS(info->tx_attr->iov_limit, 4);
	OK(fi_recvmsg(ep, &(struct fi_msg){ .msg_iov = &part, .iov_count = 1, .addr = FI_ADDR_UNSPEC }, FI_TRANSMIT_COMPLETE));
	OK(fi_inject(ep, "ab", 2, self));
	IS(success().len, 2);
	OK(memcmp(room, "ab", 2));
	IS(fi_send(ep, calloc(1, 1 << 20), info->ep_attr->max_msg_size + 1, NULL, self, NULL), -FI_EMSGSIZE);
	OK(fi_close(&ep->fid));
	stop();
}

static void triggers(void)
{
	struct fid_cntr *counter;
	struct fid_ep *alias = NULL;
	struct fi_triggered_context when[2];
	struct fi_cq_tagged_entry entry;
	struct pollfd watched = { .events = POLLIN };
	fi_addr_t self;
	char room;
	start(FI_MSG | FI_TRIGGER, FI_EP_RDM, 0);
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_FD }, &counter, NULL));
	struct fid_ep *ep = endpoint(cq, NULL, &self);
	OK(fi_ep_alias(ep, &alias, FI_TRANSMIT | FI_TRIGGER));
	for (int at = 0; at < 2; at++) {
		when[at] = (struct fi_triggered_context){ FI_TRIGGER_THRESHOLD, { .threshold = { counter, 1 } } };
		OK(fi_send(alias, &"ab"[at], 1, NULL, self, &when[at]));
	}
	OK(fi_recv(ep, &room, 1, NULL, FI_ADDR_UNSPEC, &room));
	IS(fi_cq_sread(cq, &entry, 1, NULL, 20), -FI_EAGAIN);
	OK(fi_cancel(&ep->fid, &when[0]));
	IS(failure(FI_ECANCELED, "cancelled").op_context, &when[0]);
	OK(fi_control(&counter->fid, FI_GETWAIT, &watched.fd));
	OK(fi_trywait(fabric, (struct fid *[]){ &counter->fid }, 1));
	OK(fi_cntr_add(counter, 1));
	IS(poll(&watched, 1, PATIENCE), 1);
	IS(fi_trywait(fabric, (struct fid *[]){ &counter->fid }, 1), -FI_EAGAIN);
	IS(success().op_context, &room);
	IS(room, 'b');
	IS(fi_close(&ep->fid), -FI_EBUSY);
	OK(fi_close(&alias->fid));
	OK(fi_close(&ep->fid));
	OK(fi_close(&counter->fid));
	stop();
}

static void named_contexts(void)
{
	struct fid_ep *sep, *tx[2], *rx[2];
	struct fid_av *table;
	struct sockaddr_in6 name;
	size_t len = sizeof name;
	fi_addr_t self;
	char rooms[2];
	start(FI_MSG | FI_NAMED_RX_CTX, FI_EP_RDM, 0);
	info->ep_attr->tx_ctx_cnt = info->ep_attr->rx_ctx_cnt = 2;
	OK(fi_scalable_ep(domain, info, &sep, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){ .rx_ctx_bits = 2 }, &table, NULL));
	OK(fi_scalable_ep_bind(sep, &table->fid, 0));
	for (int at = 0; at < 2; at++) {
		OK(fi_tx_context(sep, at, NULL, &tx[at], NULL));
		OK(fi_rx_context(sep, at, NULL, &rx[at], NULL));
		OK(fi_ep_bind(tx[at], &cq->fid, FI_TRANSMIT | FI_SELECTIVE_COMPLETION));
		OK(fi_ep_bind(rx[at], &cq->fid, FI_RECV));
		OK(fi_enable(tx[at]) || fi_enable(rx[at]));
	}
	OK(fi_enable(sep));
	OK(fi_getname(&sep->fid, &name, &len));
	IS(fi_av_insert(table, &name, 1, &self, 0, NULL), 1);
	for (int at = 0; at < 2; at++)
		OK(fi_recv(rx[at], &rooms[at], 1, NULL, FI_ADDR_UNSPEC, &rooms[at]));
	for (int at = 0; at < 2; at++) {
		OK(fi_send(tx[at], &"ab"[at], 1, NULL, fi_rx_addr(self, 1 - at, 2), NULL));
		IS(success().op_context, &rooms[1 - at]);
	}
	OK(memcmp(rooms, "ba", 2));
	for (int at = 0; at < 2; at++)
		OK(fi_close(&tx[at]->fid) || fi_close(&rx[at]->fid));
	OK(fi_close(&table->fid));
	OK(fi_close(&sep->fid));
	stop();
}

static void shared_table(void)
{
	char name[32];
	struct fi_av_attr attr = { .name = name, .flags = FI_READ };
	struct fid_av *writer, *reader;
	struct sockaddr_in found;
	size_t len = sizeof found;
	fi_addr_t places[4];
	snprintf(name, sizeof name, "calls %d", getpid());
	start(FI_MSG | FI_SHARED_AV, FI_EP_RDM, 0);
	IS(fi_av_open(domain, &attr, &reader, NULL), -FI_EINVAL);
	OK(fi_av_open(domain, &(struct fi_av_attr){ .name = name }, &writer, NULL));
	OK(fi_av_open(domain, &attr, &reader, NULL));
	IS(fi_av_insertsym(writer, "127.0.0.1", 2, "7000", 2, places, 0, NULL), 4);
	IS(places[3], ((fi_addr_t *) attr.map_addr)[3]);
	OK(fi_av_lookup(reader, places[3], &found, &len));
	IS(ntohl(found.sin_addr.s_addr) == 0x7f000002 && ntohs(found.sin_port) == 7001, 1);
	IS(fi_av_insert(reader, &found, 1, places, 0, NULL), 0);
	OK(fi_close(&writer->fid) || fi_close(&reader->fid));
	stop();
}

/* What a process has inserted outlives its kill while another has the table, and no longer. */
static void killed_holder(void)
{
	char name[32];
	struct fi_av_attr attr = { .name = name };
	struct fid_av *table;
	struct sockaddr_in found;
	size_t len = sizeof found;
	int status;
	snprintf(name, sizeof name, "killed %d", getpid());
	pid_t child = fork();
	start(FI_MSG | FI_SHARED_AV, FI_EP_RDM, 0);
	if (!child) {
		OK(fi_av_open(domain, &attr, &table, NULL));
		IS(fi_av_insertsvc(table, "127.0.0.1", "7000", NULL, 0, NULL), 1);
		raise(SIGSTOP);
	}
	IS(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status), 1);
	attr.flags = FI_READ;
	status = fi_av_open(domain, &attr, &table, NULL);
	OK(kill(child, SIGKILL) || waitpid(child, NULL, 0) != child || status);
	OK(fi_av_lookup(table, 0, &found, &len));
	IS(ntohs(found.sin_port), 7000);
	OK(fi_close(&table->fid));
	IS(fi_av_open(domain, &attr, &table, NULL), -FI_EINVAL);
	stop();
}

/* In the basic mode the provider chooses keys, and one region may be the whole address space. */
static void virtual_addresses(void)
{
	static char target[2];
	struct fid_mr *mrs[2];
	fi_addr_t self;
	start(FI_RMA, FI_EP_RDM, FI_MR_BASIC);
	IS(info->domain_attr->mr_mode, FI_MR_BASIC);
	struct fid_ep *ep = endpoint(cq, NULL, &self);
	OK(fi_control(&ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_COMPLETION }));
	OK(fi_mr_reg(domain, target, 1, FI_REMOTE_WRITE, 0, 0, 0, &mrs[0], NULL));
	OK(fi_mr_reg(domain, NULL, SIZE_MAX, FI_REMOTE_WRITE, 0, 0, 0, &mrs[1], NULL));
	for (int at = 0; at < 2; at++) {
		OK(fi_write(ep, &"ab"[at], 1, NULL, self, (uintptr_t) &target[at], fi_mr_key(mrs[at]), NULL));
		IS(success().flags, FI_RMA | FI_WRITE);
		OK(fi_close(&mrs[at]->fid));
	}
	OK(memcmp(target, "ab", 2));
	OK(fi_close(&ep->fid));
	stop();
}

int main(void)
{
	killed_holder();
	datagrams();
	triggers();
	named_contexts();
	shared_table();
	virtual_addresses();
	refusals();
	formats();
	ignored_pointers();
	shared_multi_receive();
	shared_directed();
	atomics();
	two_sleepers();
	rma();
	orderly_close();
	rejections();
	lowest_index();
	peek_looks_first();
	signalled_waits();
	unknown_sender();
	stuck_peer();
	receive_outlasts_restart();
	printf("every call passed under libfabric %u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
	return 0;
}
