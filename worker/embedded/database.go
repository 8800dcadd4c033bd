package embedded

import (
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/server/common/config"
	sqliteplugin "go.temporal.io/server/common/persistence/sql/sqlplugin/sqlite"
	"go.temporal.io/server/schema/sqlite"
	"google.golang.org/protobuf/types/known/durationpb"
	_ "modernc.org/sqlite" // the driver that the server uses, under its own name

	"github.com/requant-project/requant/storage"
)

// retention is how long a finished job stays in the list.
const retention = 365 * 24 * time.Hour

// schemaDigest identifies the tables that users' databases have. Temporal cannot migrate a SQLite
// file, so an upgrade that changes them must bring a migration along with the new digest.
const schemaDigest = "d1a0fffb69406ed1"

func prepareDatabase(path string) (*config.SQL, error) {
	if path == "" {
		// The plugin gives a database in memory its schema.
		database := sqliteConfig(storage.UniqueName(), map[string]string{"mode": "memory", "cache": "shared"})
		return database, createNamespace(database)
	}
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err := createDatabase(path); err != nil {
			return nil, err
		}
	}
	if digest, err := readSchemaDigest(path); err != nil {
		return nil, fmt.Errorf("%s cannot be read; move it away to start with no jobs: %w", path, err)
	} else if digest != schemaDigest {
		return nil, fmt.Errorf("%s was written by a requant with another Temporal schema (%s, not %s): "+
			"finish its jobs with that build, or move it away to start with none", path, digest, schemaDigest)
	}
	database := sqliteConfig(path, map[string]string{"mode": "rw", "journal_mode": "wal", "synchronous": "normal"})
	return database, createNamespace(database)
}

// createDatabase works under another name, so that a crash never leaves half a schema.
func createDatabase(path string) error {
	draft := path + ".new"
	// A log that outlived its database would be applied to the new one.
	for _, stale := range []string{draft, draft + "-journal", path + "-wal", path + "-shm"} {
		if err := os.RemoveAll(stale); err != nil {
			return err
		}
	}
	if err := sqlite.SetupSchema(sqliteConfig(draft, map[string]string{"mode": "rwc"})); err != nil {
		return err
	}
	if digest, err := readSchemaDigest(draft); err != nil {
		return err
	} else if digest != schemaDigest {
		return fmt.Errorf("this build's Temporal has the schema %s, and no migration from %s", digest, schemaDigest)
	}
	return os.Rename(draft, path)
}

func readSchemaDigest(path string) (string, error) {
	database, err := sql.Open("sqlite", "file:"+escape(path)+"?mode=rw")
	if err != nil {
		return "", err
	}
	defer database.Close()
	var statements sql.NullString
	if err := database.QueryRow(`SELECT group_concat(sql, ';' ORDER BY name) FROM sqlite_schema WHERE name NOT LIKE 'sqlite_%'`).Scan(&statements); err != nil {
		return "", err
	}
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(statements.String))), nil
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
