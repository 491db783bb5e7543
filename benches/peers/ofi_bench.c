/* tagged.h's work on a provider of libfabric. pair.h has the usage.
 *
 * With the one argument --version, it prints the version of the libfabric that it loaded.
 */
#include "tagged.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

#define CHECK(call) check(call, #call)

/* The bits that MPI keeps for its protocol, and ignores in every receive. */
#define PROTOCOL_BITS (0xfULL << 60)

/* A buffer's registration, if the provider wants one. */
struct region {
	struct fid_mr *mr;
	void *descriptor;
};

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;
static struct region out_region, in_region;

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
	hints->caps = FI_TAGGED | (pair.mpi ? FI_DIRECTED_RECV : 0);
	hints->domain_attr->cq_data_size = pair.mpi ? sizeof(int) : 0;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->fabric_attr->prov_name = strdup(pair.provider);
	const char *source = strcmp(pair.provider, "shm") ? pair.own_address : NULL;
	check(fi_getinfo(FI_VERSION(1, 17), source, NULL, source ? FI_SOURCE : 0, hints, &info),
	      pair.mpi ? "finding the provider, with directed receives and remote data (--traffic rpc needs neither)"
		       : "finding the provider");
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

static struct region open_region(char *bytes, size_t size)
{
	static uint64_t key;
	struct region region = { 0 };
	if (info->domain_attr->mr_mode & FI_MR_LOCAL) {
		CHECK(fi_mr_reg(domain, bytes, size, FI_SEND | FI_RECV, 0, ++key, 0, &region.mr, NULL));
		region.descriptor = fi_mr_desc(region.mr);
	}
	return region;
}

static void close_all(void)
{
	CHECK(fi_close(&ep->fid));
	if (out_region.mr) {
		CHECK(fi_close(&out_region.mr->fid));
		CHECK(fi_close(&in_region.mr->fid));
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

static void post_recv(char *buffer, size_t size, uint64_t tag)
{
	fi_addr_t source = pair.mpi ? peer : FI_ADDR_UNSPEC;
	uint64_t ignore = pair.mpi ? PROTOCOL_BITS : 0;
	ssize_t rc;
	while ((rc = fi_trecv(ep, buffer, size, in_region.descriptor, source, tag, ignore, buffer)) == -FI_EAGAIN)
		reap();
	check(rc, "fi_trecv");
	owed++;
}

static inline ssize_t try_send(size_t size, uint64_t tag, bool inject)
{
	if (inject)
		return pair.mpi ? fi_tinjectdata(ep, out, size, RANK, peer, tag) : fi_tinject(ep, out, size, peer, tag);
	if (pair.mpi)
		return fi_tsenddata(ep, out, size, out_region.descriptor, RANK, peer, tag, out);
	return fi_tsend(ep, out, size, out_region.descriptor, peer, tag, out);
}

static void post_send(size_t size, uint64_t tag, bool may_inject)
{
	bool inject = may_inject && size <= info->tx_attr->inject_size;
	ssize_t rc;
	while ((rc = try_send(size, tag, inject)) == -FI_EAGAIN)
		reap();
	check(rc, "a send");
	owed += !inject;
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--version")) {
		printf("%u.%u\n", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
		return 0;
	}
	prepare(argc, argv);
	open_endpoint();
	out_region = open_region(out, pair.size);
	in_region = open_region(in, in_size);
	double microseconds = work();
	close_all();
	report(&pair, microseconds);
	return 0;
}
