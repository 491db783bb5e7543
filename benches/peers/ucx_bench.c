/* tagged.h's work on UCX. pair.h has the usage; UCX_TLS chooses the transport, and PROVIDER is ignored.
 *
 * It posts what MPI posts on UCX. The sender's rank is part of the tag, in place of a directed receive and
 * remote data. UCX needs no protocol bits, so none is ignored. It has no inject, but a send that can leave
 * at once returns no request.
 *
 * With the one argument --version, it prints the version of the UCX that it loaded.
 */
#include "tagged.h"
#include "ucx_check.h"

#define EVERY_BIT UINT64_MAX

enum { RANK_SHIFT = 32, LONGEST_ADDRESS = 8192 };

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static ucp_tag_t source;

static void open_endpoint(void)
{
	ucp_params_t features = { .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG };
	ucp_worker_params_t threads = { .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
					.thread_mode = UCS_THREAD_MODE_SINGLE };
	CHECK(ucp_init(&features, NULL, &context));
	CHECK(ucp_worker_create(context, &threads, &worker));

	static char name[LONGEST_ADDRESS];
	ucp_address_t *address;
	size_t length;
	CHECK(ucp_worker_get_address(worker, &address, &length));
	check(length <= sizeof name ? UCS_OK : UCS_ERR_BUFFER_TOO_SMALL, "the worker's address");
	memcpy(name, address, length);
	ucp_worker_release_address(worker, address);
	swap(&pair, name, sizeof name);

	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)name };
	CHECK(ucp_ep_create(worker, &peer, &ep));
}

static void reap(void)
{
	ucp_worker_progress(worker);
}

static void completed(void *request, ucs_status_t status, void *user_data)
{
	(void)user_data;
	check(status, "a completion");
	ucp_request_free(request);
	owed--;
}

static void received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data)
{
	(void)info;
	completed(request, status, user_data);
}

static const ucp_request_param_t sending = { .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = completed };

/* As with the other libraries, every receive completes, even one whose message came first. */
static const ucp_request_param_t receiving = {
	.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
	.cb.recv = received,
};

static inline void track(ucs_status_ptr_t request, const char *what)
{
	if (UCS_PTR_IS_ERR(request))
		check(UCS_PTR_STATUS(request), what);
	owed += request != NULL;
}

static void post_recv(char *buffer, size_t size, uint64_t tag)
{
	track(ucp_tag_recv_nbx(worker, buffer, size, source | tag, EVERY_BIT, &receiving), "ucp_tag_recv_nbx");
}

static void post_send(size_t size, uint64_t tag, bool may_inject)
{
	(void)may_inject;
	track(ucp_tag_send_nbx(ep, out, size, source | tag, &sending), "ucp_tag_send_nbx");
}

static void close_all(void)
{
	track(ucp_ep_close_nbx(ep, &sending), "ucp_ep_close_nbx");
	settle();
	meet();
	ucp_worker_destroy(worker);
	ucp_cleanup(context);
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "--version")) {
		puts(ucp_get_version_string());
		return 0;
	}
	prepare(argc, argv);
	source = pair.mpi ? (ucp_tag_t)RANK << RANK_SHIFT : 0;
	open_endpoint();
	double microseconds = work();
	close_all();
	report(&pair, microseconds);
	return 0;
}
