/* The work of fabtest's tagged benchmarks, on a provider of libfabric. pair.h has the usage.
 *
 *   lat       ping-pong, half the round trip; messages that fit are injected
 *   bw        windows of 64 sends, each owing a completion, into one buffer; one acknowledgement a window
 *   bw-owned  the same, into 64 buffers
 *
 * With the one argument --version, it prints the version of the libfabric that it loaded.
 */
#include "pair.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#define CHECK(call) check(call, #call)

enum { DATA_TAG = 1, ACK_TAG = 2, LINE = 64 };

/* Memory, and its registration if the provider wants one. */
struct region {
	char *bytes;
	struct fid_mr *mr;
	void *descriptor;
};

static struct pair pair;
static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;
static struct region out, in;
static size_t stride; /* From one receive buffer of a window to the next. */
static long owed;

static inline void check(long rc, const char *what)
{
	if (rc < 0) {
		fprintf(stderr, "%s: %s\n", what, fi_strerror(-rc));
		exit(1);
	}
}

static void open_endpoint(void)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = FI_TAGGED;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->fabric_attr->prov_name = strdup(pair.provider);
	const char *source = strcmp(pair.provider, "shm") ? pair.own_address : NULL;
	CHECK(fi_getinfo(FI_VERSION(1, 17), source, NULL, source ? FI_SOURCE : 0, hints, &info));
	fi_freeinfo(hints);

	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_TAGGED, .size = 4096 };
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &av_attr, &av, NULL));
	CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK(fi_enable(ep));

	char name[256] = { 0 };
	size_t length = sizeof name;
	CHECK(fi_getname(&ep->fid, name, &length));
	swap(&pair, name, sizeof name);
	CHECK(fi_av_insert(av, name, 1, &peer, 0, NULL) == 1 ? 0 : -FI_EINVAL);
}

static struct region open_region(size_t size, char byte)
{
	static uint64_t key;
	struct region region = { .bytes = filled(size, byte) };
	if (info->domain_attr->mr_mode & FI_MR_LOCAL) {
		CHECK(fi_mr_reg(domain, region.bytes, size, FI_SEND | FI_RECV, 0, ++key, 0, &region.mr, NULL));
		region.descriptor = fi_mr_desc(region.mr);
	}
	return region;
}

static void close_all(void)
{
	CHECK(fi_close(&ep->fid));
	if (out.mr) {
		CHECK(fi_close(&out.mr->fid));
		CHECK(fi_close(&in.mr->fid));
	}
	CHECK(fi_close(&cq->fid));
	CHECK(fi_close(&av->fid));
	CHECK(fi_close(&domain->fid));
	CHECK(fi_close(&fabric->fid));
	fi_freeinfo(info);
}

static void reap(void)
{
	struct fi_cq_tagged_entry done[WINDOW];
	ssize_t count = fi_cq_read(cq, done, WINDOW);
	if (count == -FI_EAGAIN)
		return;
	struct fi_cq_err_entry failure;
	if (count == -FI_EAVAIL && fi_cq_readerr(cq, memset(&failure, 0, sizeof failure), 0) == 1)
		count = -failure.err;
	check(count, "a completion");
	owed -= count;
}

static void settle(void)
{
	while (owed > 0)
		reap();
}

static void post_recv(char *buffer, size_t size, uint64_t tag)
{
	ssize_t rc;
	while ((rc = fi_trecv(ep, buffer, size, in.descriptor, FI_ADDR_UNSPEC, tag, 0, buffer)) == -FI_EAGAIN)
		reap();
	check(rc, "fi_trecv");
	owed++;
}

static void post_send(size_t size, uint64_t tag, bool may_inject)
{
	bool inject = may_inject && size <= info->tx_attr->inject_size;
	ssize_t rc;
	while ((rc = inject ? fi_tinject(ep, out.bytes, size, peer, tag)
			    : fi_tsend(ep, out.bytes, size, out.descriptor, peer, tag, out.bytes)) == -FI_EAGAIN)
		reap();
	check(rc, "fi_tsend");
	owed += !inject;
}

static void round_trip(long step)
{
	(void)step;
	if (pair.leader)
		post_send(pair.size, DATA_TAG, true);
	post_recv(in.bytes, pair.size, DATA_TAG);
	settle();
	if (!pair.leader)
		post_send(pair.size, DATA_TAG, true);
}

static void window(long step)
{
	(void)step;
	if (pair.leader)
		post_recv(in.bytes, 1, ACK_TAG);
	for (int i = 0; i < WINDOW; i++) {
		if (pair.leader)
			post_send(pair.size, DATA_TAG, false);
		else
			post_recv(in.bytes + i * stride, pair.size, DATA_TAG);
	}
	settle();
	if (!pair.leader)
		post_send(1, ACK_TAG, true);
}

static bool arrived(void)
{
	for (int i = 0; i < WINDOW; i++)
		if (in.bytes[i * stride] != 'L' || in.bytes[i * stride + pair.size - 1] != 'L')
			return false;
	return true;
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--version")) {
		printf("%u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
		return 0;
	}
	pair = pair_up(argc, argv);
	open_endpoint();
	stride = pair.owned && !pair.leader ? (pair.size + LINE - 1) / LINE * LINE : 0;
	out = open_region(pair.size, pair.leader ? 'L' : 'F');
	in = open_region((WINDOW - 1) * stride + pair.size, 0);

	double microseconds = pair.latency ? measure(&pair, round_trip) : measure(&pair, window);
	settle();

	/* The server's last message may need progress until the leader has it. */
	char byte = 0;
	while (!pair.leader && recv(pair.link, &byte, 1, MSG_DONTWAIT | MSG_PEEK) < 0)
		reap();
	swap(&pair, &byte, 1);
	close_all();
	if (!pair.leader && !arrived()) {
		fputs("the received bytes are wrong\n", stderr);
		return 1;
	}
	report(&pair, microseconds);
	return 0;
}
