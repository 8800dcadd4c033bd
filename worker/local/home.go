// Package local keeps what `requant serve` stores on its host, and lets the owner's
// other commands find it:
//
//	REQUANT_HOME/server-v1/temporal.db, certificate.pem, key.pem, address, lock
package local

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"go.temporal.io/sdk/client"

	"github.com/requant-project/requant/storage"
)

// Home is the folder of a user's server. Its name carries the version of what it holds.
type Home string

// FindHome reads REQUANT_HOME, which defaults to the user's state directory.
func FindHome() (Home, error) {
	dir := os.Getenv("REQUANT_HOME")
	if dir == "" {
		home, err := os.UserHomeDir()
		if err != nil && os.Getenv("XDG_STATE_HOME") == "" {
			return "", fmt.Errorf("set REQUANT_HOME: %w", err)
		}
		dir = filepath.Join(cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(home, ".local", "state")), "requant")
	}
	dir, err := filepath.Abs(filepath.Join(dir, "server-v1"))
	return Home(dir), err
}

func (h Home) path(name string) string { return filepath.Join(string(h), name) }

// Database is the server's SQLite file.
func (h Home) Database() string { return h.path("temporal.db") }

func (h Home) certificatePath() string { return h.path("certificate.pem") }

func (h Home) keyPath() string { return h.path("key.pem") }

// Lock makes the folder private and locks it for one server.
func (h Home) Lock(ctx context.Context) (io.Closer, error) {
	err := os.MkdirAll(string(h), 0o700)
	if err == nil {
		err = os.Chmod(string(h), 0o700)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot keep jobs in %s: %w; set REQUANT_HOME to a folder that you can write to",
			filepath.Dir(string(h)), err)
	}
	// Commands hold the lock for an instant to see whether a server does.
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	lock := flock.New(h.path("lock"))
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("requant serve is already running for %s; set another REQUANT_HOME for a second one",
			filepath.Dir(string(h)))
	} else if err != nil {
		return nil, err
	}
	return lock, nil
}

// Identity returns the server's identity, and creates it the first time. The caller must hold the lock.
func (h Home) Identity(ctx context.Context) (*Identity, error) {
	identity, err := h.readIdentity()
	if !errors.Is(err, fs.ErrNotExist) {
		return identity, err
	}
	if identity, err = NewIdentity(); err != nil {
		return nil, err
	}
	if err := storage.WriteFile(ctx, storage.Disk{}, h.keyPath(), identity.keyPEM); err != nil {
		return nil, err
	}
	if err := os.Chmod(h.keyPath(), 0o600); err != nil {
		return nil, err
	}
	return identity, storage.WriteFile(ctx, storage.Disk{}, h.certificatePath(), identity.certificatePEM)
}

func (h Home) readIdentity() (*Identity, error) {
	certificate, err := os.ReadFile(h.certificatePath())
	if err != nil {
		return nil, err
	}
	key, err := os.ReadFile(h.keyPath())
	if err != nil {
		return nil, err
	}
	return parseIdentity(certificate, key)
}

// Address is where the server listens, or last did.
func (h Home) Address() string {
	address, _ := os.ReadFile(h.path("address"))
	return string(address)
}

// Announce records where the server listens.
func (h Home) Announce(ctx context.Context, address string) error {
	return storage.WriteFile(ctx, storage.Disk{}, h.path("address"), []byte(address))
}

// Running returns the options that connect to the user's server, if one is running.
func (h Home) Running() (options client.Options, running bool, err error) {
	lock := flock.New(h.path("lock"), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	if free, err := lock.TryRLock(); free || err != nil || h.Address() == "" {
		return options, false, nil // a folder that we cannot read holds no server of ours
	}
	identity, err := h.readIdentity()
	if err != nil {
		return options, false, err
	}
	connection := client.ConnectionOptions{TLS: identity.ClientTLS()}
	return client.Options{HostPort: h.Address(), ConnectionOptions: connection}, true, nil
}

// Environment lists the variables with which the temporal command, or any SDK's envconfig, connects.
func (h Home) Environment() [][2]string {
	return [][2]string{
		{"TEMPORAL_ADDRESS", h.Address()},
		{"TEMPORAL_TLS", "true"},
		{"TEMPORAL_TLS_CLIENT_CERT_PATH", h.certificatePath()},
		{"TEMPORAL_TLS_CLIENT_KEY_PATH", h.keyPath()},
		{"TEMPORAL_TLS_SERVER_CA_CERT_PATH", h.certificatePath()},
	}
}
