// Package embedded runs the real Temporal server inside the process, on loopback, for its
// owner alone. It takes minutes to compile, so only the command imports it.
package embedded

import (
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/server/common/authorization"
	"go.temporal.io/server/common/cluster"
	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/dynamicconfig"
	"go.temporal.io/server/common/log"
	"go.temporal.io/server/common/membership/static"
	"go.temporal.io/server/common/metrics"
	sqliteplugin "go.temporal.io/server/common/persistence/sql/sqlplugin/sqlite"
	"go.temporal.io/server/common/primitives"
	"go.temporal.io/server/common/testing/freeport"
	"go.temporal.io/server/temporal"
	"google.golang.org/grpc/credentials"

	"github.com/requant-project/requant/worker/local"
)

const (
	loopback    = "127.0.0.1"
	clusterName = "active"
)

// Options configures a server.
type Options struct {
	// Database is a SQLite file. Without one, the server's state ends with the process.
	Database string
	// Port is the port for clients, or 0 for any that is free.
	Port int
	// Identity is the TLS certificate that every port presents, and requires of its clients.
	Identity *local.Identity
	// LogLevel is that of the server's own log on stderr.
	LogLevel string
}

// Server is a running server.
type Server struct {
	// Address is where clients connect.
	Address string
	tls     *tls.Config
	server  temporal.Server
}

// Start returns once the server takes requests in the namespace "default".
func Start(options Options) (*Server, error) {
	database, err := prepareDatabase(options.Database)
	if err != nil {
		return nil, fmt.Errorf("preparing the server's database: %w", err)
	}
	settings := newConfig(options, database)
	hosts := map[primitives.ServiceName]static.Hosts{}
	for name, service := range settings.Services {
		hosts[primitives.ServiceName(name)] = static.SingleLocalHost(address(service.RPC.GRPCPort))
	}
	server, err := temporal.NewServer(
		temporal.WithConfig(settings),
		// The system worker serves schedules and batch operations, and costs a second to stop.
		temporal.ForServices([]string{
			string(primitives.FrontendService), string(primitives.HistoryService), string(primitives.MatchingService),
		}),
		temporal.WithStaticHosts(hosts),
		temporal.WithDynamicConfigClient(dynamicSettings),
		temporal.WithLogger(log.NewZapLogger(log.BuildZapLogger(log.Config{Level: options.LogLevel}))),
		temporal.WithCustomMetricsHandler(metrics.NoopMetricsHandler),
		// Whoever gets past TLS is the owner.
		temporal.WithAuthorizer(authorization.NewNoopAuthorizer()),
		temporal.WithClaimMapper(func(*config.Config) authorization.ClaimMapper {
			return authorization.NewNoopClaimMapper()
		}),
	)
	if err == nil {
		err = server.Start()
	}
	if err == nil {
		err = awaitFrontend(settings.PublicClient.HostPort, credentials.NewTLS(options.Identity.ClientTLS()))
	}
	if err != nil {
		return nil, fmt.Errorf("starting the Temporal server: %w", err)
	}
	return &Server{Address: settings.PublicClient.HostPort, tls: options.Identity.ClientTLS(), server: server}, nil
}

// ClientOptions connects to the server.
func (s *Server) ClientOptions() client.Options {
	// Worker heartbeats are turned off: nothing here reads them, and they cost requests at every start.
	return client.Options{
		HostPort: s.Address, ConnectionOptions: client.ConnectionOptions{TLS: s.tls}, WorkerHeartbeatInterval: -1,
	}
}

// Stop shuts the server down.
func (s *Server) Stop() error { return s.server.Stop() }

var dynamicSettings = dynamicconfig.StaticClient{
	// By default the server reports its version and platform to Temporal.
	dynamicconfig.EnableServerVersionCheck.Key(): false,
	// One partition, and quick polling, take an activity's overhead from 45 ms to a few.
	dynamicconfig.MatchingNumTaskqueueReadPartitions.Key():  1,
	dynamicconfig.MatchingNumTaskqueueWritePartitions.Key(): 1,
	dynamicconfig.TransferProcessorMaxPollRPS.Key():         1000,
	dynamicconfig.VisibilityProcessorMaxPollRPS.Key():       1000,
	// The default of ten lists a second makes an open UI and submitting commands wait for each other.
	dynamicconfig.FrontendMaxNamespaceVisibilityRPSPerInstance.Key(): 1000,
	// Running the same command again at once reuses its workflow id.
	dynamicconfig.WorkflowIdReuseMinimalInterval.Key(): time.Duration(0),
	// Deleting a job would otherwise wait up to 30 s for a checkpoint past its closing tasks. Those
	// only tell a parent workflow, which jobs do not have, and client.Delete waits until the job is listed as ended.
	dynamicconfig.TransferProcessorEnsureCloseBeforeDelete.Key(): false,
	// A busy server may drop the notice that a job has ended, and its client then waits out the poll.
	dynamicconfig.HistoryLongPollExpirationInterval.Key(): 250 * time.Millisecond,
}

func address(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }

func newConfig(options Options, database *config.SQL) *config.Config {
	services := map[string]config.Service{}
	for _, name := range []primitives.ServiceName{
		primitives.FrontendService, primitives.HistoryService, primitives.MatchingService, primitives.WorkerService,
	} {
		port := options.Port
		if port == 0 || name != primitives.FrontendService {
			port = freeport.MustGetFreePort()
		}
		services[string(name)] = config.Service{RPC: config.RPC{GRPCPort: port, BindOnIP: loopback}}
	}
	frontend := address(services[string(primitives.FrontendService)].RPC.GRPCPort)
	certificate, key := options.Identity.Base64()
	clientSide := config.ClientTLS{ServerName: local.ServerName, RootCAData: []string{certificate}}
	mutual := config.GroupTLS{
		Client: clientSide,
		Server: config.ServerTLS{
			CertData: certificate, KeyData: key, ClientCAData: []string{certificate}, RequireClientAuth: true,
		},
	}
	return &config.Config{
		Global: config.Global{
			Membership: config.Membership{BroadcastAddress: loopback},
			TLS: config.RootTLS{
				Internode: mutual, Frontend: mutual,
				SystemWorker: config.WorkerTLS{CertData: certificate, KeyData: key, Client: clientSide},
			},
		},
		Persistence: config.Persistence{
			DefaultStore: sqliteplugin.PluginName, VisibilityStore: sqliteplugin.PluginName, NumHistoryShards: 1,
			DataStores: map[string]config.DataStore{sqliteplugin.PluginName: {SQL: database}},
		},
		ClusterMetadata: &cluster.Config{
			FailoverVersionIncrement: 10, MasterClusterName: clusterName, CurrentClusterName: clusterName,
			ClusterInformation: map[string]cluster.ClusterInformation{
				clusterName: {Enabled: true, InitialFailoverVersion: 1, RPCAddress: frontend},
			},
		},
		DCRedirectionPolicy: config.DCRedirectionPolicy{Policy: "noop"},
		Services:            services,
		PublicClient:        config.PublicClient{HostPort: frontend},
	}
}
