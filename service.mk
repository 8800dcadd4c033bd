# Checks of the workflows and of a real cluster; docs/cluster.md describes them. The including Makefile sets GO, TOOLS and CONDA_CREATE.

CLUSTER_TOOLS := $(TOOLS)/cluster
CLUSTER_PACKAGES := temporalio-cli=1.7.0 seaweedfs=4.18
WORKFLOWCHECK_VERSION := v0.6.0
WORKFLOWCHECK := $(TOOLS)/workflowcheck-$(WORKFLOWCHECK_VERSION)/workflowcheck
# KILLS is how many times test-cluster kills a command, a worker or a server, and SEED picks the moments.
KILLS ?= 8
SEED ?= 1
# BENCH picks some of the benchmarks of bench-cluster, by the rest of their names.
BENCH ?=
# The cases mostly wait for timeouts, so more of them run at once than there are cores.
CLUSTER_TEST := PATH="$(CLUSTER_TOOLS)/bin:$$PATH" $(GO) test -tags cluster -ldflags '-s -w' -count 1 -timeout 40m -parallel 8 -v ./cmd/requant

.PHONY: test-cluster bench-cluster record-histories lint-workflows

$(CLUSTER_TOOLS)/bin/temporal:
	$(CONDA_CREATE) $(CLUSTER_TOOLS) $(CLUSTER_PACKAGES)

$(WORKFLOWCHECK):
	GOBIN=$(@D) $(GO) install go.temporal.io/sdk/contrib/tools/workflowcheck@$(WORKFLOWCHECK_VERSION)

test-cluster: $(CLUSTER_TOOLS)/bin/temporal ## Test against real Temporal and S3 servers on loopback
	$(CLUSTER_TEST) -run '^TestCluster' -kills $(KILLS) -seed $(SEED)

bench-cluster: $(CLUSTER_TOOLS)/bin/temporal ## Time planning, a second worker on many jobs and on one, and orchestration
	$(CLUSTER_TEST) -run '^$$' -bench '^BenchmarkCluster$(BENCH)' -benchtime 1x

record-histories: $(CLUSTER_TOOLS)/bin/temporal ## Record the histories that workflows/testdata lacks
	$(CLUSTER_TEST) -run '^TestRecordHistories$$' -record $(CURDIR)/workflows/testdata

lint-workflows: $(WORKFLOWCHECK) ## Check that the workflows are deterministic
	$(WORKFLOWCHECK) -test=false -config workflows/workflowcheck.yaml ./workflows
