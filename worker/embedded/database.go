package embedded

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"

	"github.com/jmoiron/sqlx"
	"go.temporal.io/sdk/client"
	"go.temporal.io/server/common/config"
	sqliteplugin "go.temporal.io/server/common/persistence/sql/sqlplugin/sqlite"
	"go.temporal.io/server/schema/sqlite"
	"google.golang.org/protobuf/types/known/durationpb"
	_ "modernc.org/sqlite" // the driver that the server uses, under its own name

	"github.com/requant-project/requant/storage"
)

// prepareDatabase creates or migrates the SQLite file at path. Without a path the database is in memory.
func prepareDatabase(path string) (*config.SQL, error) {
	if path == "" {
		// The plugin gives a database in memory its schema.
		database := sqliteConfig(storage.UniqueName(), map[string]string{"mode": "memory", "cache": "shared"})
		return database, createNamespace(database)
	}
	if err := makeCurrent(path); err != nil {
		return nil, err
	}
	if err := withDatabase(path, keepJobs); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	database := sqliteConfig(path, map[string]string{"mode": "rw", "journal_mode": "wal", "synchronous": "normal"})
	return database, createNamespace(database)
}

// makeCurrent leaves a database with this build's schema at path. It builds a new or migrated
// one under another name and renames it, so a crash leaves either the old database or the new one.
func makeCurrent(path string) error {
	draft, scratch := path+".new", path+".old"
	if err := removeDatabases(draft, scratch); err != nil {
		return err
	}
	defer removeDatabases(draft, scratch) //nolint:errcheck // the next start tries again
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		// A log that outlived its database would be applied to the new one.
		if err := removeDatabases(path); err != nil {
			return err
		}
		if err := withDatabase(draft, createSchema); err != nil {
			return err
		}
		return storage.Disk{}.Move(context.Background(), draft, path)
	}
	version, outdated, err := checkSchema(path)
	if err != nil || !outdated {
		return err
	}
	if err := migrate(path, version, scratch, draft); err != nil {
		return fmt.Errorf("%s could not be migrated, and is as it was: %w", path, err)
	}
	return storage.Disk{}.Move(context.Background(), draft, path)
}

func removeDatabases(paths ...string) (err error) {
	for _, path := range paths {
		for _, suffix := range []string{"", "-journal", "-wal", "-shm"} {
			err = errors.Join(err, os.RemoveAll(path+suffix))
		}
	}
	return err
}

// withDatabase calls use with one connection to a SQLite file, which it creates if need be.
func withDatabase(path string, use func(*sqlx.DB) error) error {
	database, err := sqlx.Open("sqlite", "file:"+escape(path))
	if err != nil {
		return err
	}
	database.SetMaxOpenConns(1) // ATTACH and :memory: hold for one connection only
	err = use(database)
	return errors.Join(err, database.Close())
}

func sqliteConfig(name string, attributes map[string]string) *config.SQL {
	return &config.SQL{PluginName: sqliteplugin.PluginName, DatabaseName: escape(name), ConnectAttributes: attributes}
}

// escape fits a path into SQLite's file: URI.
func escape(path string) string { return (&url.URL{Path: path}).EscapedPath() }

func createNamespace(database *config.SQL) error {
	namespace, err := sqlite.NewNamespaceConfig(clusterName, client.DefaultNamespace, false, nil)
	if err != nil {
		return err
	}
	namespace.Detail.Config.Retention = durationpb.New(retention)
	return sqlite.CreateNamespaces(database, namespace)
}
