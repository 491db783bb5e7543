/* The system's libfabric, made to impose FI_MR_LOCAL, FI_MR_ENDPOINT and FI_CONTEXT2 on its RDM endpoints, as some
 * hardware does. It aborts when a caller breaks one of them. Load it with FERROFAB_OFI_LIBRARY. */
#include <dlfcn.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(holds) ((holds) ? (void)0 : (fprintf(stderr, "strict libfabric: not so: %s\n", #holds), abort()))
#define REAL(name) ((typeof(&name))dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))
#define MODES (FI_MR_LOCAL | FI_MR_ENDPOINT)

/* Gives an object a table of its own, and keeps the provider's. A side uses one provider and one thread. */
#define PATCH(table, real) ({ static typeof(real) own; if (table != &own) own = real = *table; table = &own; })
static struct fi_ops_fabric fabric_ops;
static struct fi_ops_domain domain_ops;
static struct fi_ops_mr mr_ops;
static struct fi_ops region_ops, endpoint_ops;
static struct fi_ops_msg msg_ops;
static struct fi_ops_tagged tagged_ops;
static struct fi_ops_rma rma_ops;

static struct region {
	struct fid_mr *mr;
	const char *start;
	size_t len;
	struct fid *endpoint;
	int enabled;
} regions[8192];
#define EACH(region) for (struct region *region = regions; region < regions + 8192; region++)

static struct region *find(void *mr) {
	EACH(region) if (region->mr == mr) return region;
	abort();
}

static int bind_region(struct fid *mr, struct fid *endpoint, uint64_t flags) {
	REQUIRE(endpoint->fclass == FI_CLASS_EP && !flags && !find(mr)->enabled);
	find(mr)->endpoint = endpoint;
	return 0;
}

static int enable_region(struct fid *mr, int command, void *argument) {
	REQUIRE(command == FI_ENABLE && find(mr)->endpoint);
	find(mr)->enabled = 1;
	return 0;
}

static int close_region(struct fid *mr) {
	REQUIRE(find(mr)->enabled);
	*find(mr) = (struct region){0};
	return region_ops.close(mr);
}

static int open_region(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
		       uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
	int failed = mr_ops.reg(domain, start, len, access, offset, key, flags, mr, context);
	if (failed) return failed;
	*find(NULL) = (struct region){*mr, start, len};
	(*mr)->mem_desc = *mr;
	struct fi_ops *ops = PATCH((*mr)->fid.ops, region_ops);
	ops->bind = bind_region, ops->control = enable_region, ops->close = close_region;
	return 0;
}

static int close_endpoint(struct fid *endpoint) {
	EACH(region) REQUIRE(region->endpoint != endpoint);
	return endpoint_ops.close(endpoint);
}

static void check(struct fid_ep *endpoint, const struct iovec *parts, void **descriptors, size_t count, void *context) {
	memset(context, 0xa5, sizeof(struct fi_context2));
	for (size_t index = 0; index < count; index++) {
		REQUIRE(descriptors[index]);
		struct region *region = find(descriptors[index]);
		const char *start = parts[index].iov_base;
		REQUIRE(region->enabled && region->endpoint == &endpoint->fid);
		REQUIRE(region->start <= start && start + parts[index].iov_len <= region->start + region->len);
	}
}

#define CHECKED(name, real, type)                                                          \
	static ssize_t name(struct fid_ep *endpoint, const struct type *it, uint64_t flags) { \
		check(endpoint, it->msg_iov, it->desc, it->iov_count, it->context);        \
		struct type plain = *it;                                                   \
		plain.desc = NULL;                                                         \
		return real(endpoint, &plain, flags);                                      \
	}
CHECKED(checked_send, msg_ops.sendmsg, fi_msg)
CHECKED(checked_recv, msg_ops.recvmsg, fi_msg)
CHECKED(checked_tsend, tagged_ops.sendmsg, fi_msg_tagged)
CHECKED(checked_trecv, tagged_ops.recvmsg, fi_msg_tagged)
CHECKED(checked_read, rma_ops.readmsg, fi_msg_rma)
CHECKED(checked_write, rma_ops.writemsg, fi_msg_rma)

/* The provider underneath is not told of the modes. */
#define WITHOUT_MODES(info, call) \
	({ info->domain_attr->mr_mode &= ~MODES; int result = call; info->domain_attr->mr_mode |= MODES; result; })

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
	int failed = WITHOUT_MODES(info, domain_ops.endpoint(domain, info, out, context));
	if (failed) return failed;
	PATCH((*out)->fid.ops, endpoint_ops)->close = close_endpoint;
	PATCH((*out)->msg, msg_ops)->sendmsg = checked_send, (*out)->msg->recvmsg = checked_recv;
	PATCH((*out)->tagged, tagged_ops)->sendmsg = checked_tsend, (*out)->tagged->recvmsg = checked_trecv;
	PATCH((*out)->rma, rma_ops)->readmsg = checked_read, (*out)->rma->writemsg = checked_write;
	return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
	int failed = WITHOUT_MODES(info, fabric_ops.domain(fabric, info, out, context));
	if (failed) return failed;
	PATCH((*out)->ops, domain_ops)->endpoint = open_endpoint;
	PATCH((*out)->mr, mr_ops)->reg = open_region;
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
	int failed = REAL(fi_fabric)(attr, out, context);
	if (!failed) PATCH((*out)->ops, fabric_ops)->domain = open_domain;
	return failed;
}

int fi_getinfo(uint32_t api, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	       struct fi_info **out) {
	if ((hints->domain_attr->mr_mode & MODES) != MODES || !(hints->mode & FI_CONTEXT2)) return -FI_ENODATA;
	if (hints->ep_attr->type != FI_EP_RDM || hints->caps & FI_ATOMIC) return -FI_ENODATA;
	int failed = WITHOUT_MODES(hints, REAL(fi_getinfo)(api, node, service, flags, hints, out));
	for (struct fi_info *each = failed ? NULL : *out; each; each = each->next) {
		each->domain_attr->mr_mode |= MODES;
		each->mode |= FI_CONTEXT2;
	}
	return failed;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
