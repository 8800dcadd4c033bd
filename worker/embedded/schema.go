package embedded

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"

	"github.com/jmoiron/sqlx"
	"go.temporal.io/server/schema"
	"go.temporal.io/server/schema/sqlite"
)

// schemaVersion is a version of Temporal's SQLite schema, as 1000*major + minor. Temporal does
// not record it in a database that it creates, so we keep it in SQLite's user_version.
type schemaVersion int

// unrecordedVersion is the schema of a database whose user_version is not set.
const unrecordedVersion schemaVersion = 11

func parseVersion(text string) (schemaVersion, error) {
	var major, minor schemaVersion
	_, err := fmt.Sscanf(text, "%d.%d", &major, &minor)
	return 1000*major + minor, err
}

func (v schemaVersion) String() string { return fmt.Sprintf("%d.%d", int(v)/1000, int(v)%1000) }

// createSchema gives an empty database this build's tables, and records their version.
func createSchema(database *sqlx.DB) error {
	version, err := parseVersion(sqlite.Version)
	if err != nil {
		return err
	}
	if err := runScripts(database, "sqlite/v3/temporal/schema.sql", "sqlite/v3/visibility/schema.sql"); err != nil {
		return err
	}
	_, err = database.Exec(fmt.Sprintf("PRAGMA user_version = %d", version))
	return err
}

// runScripts runs some of the SQL files that the server ships, in one transaction.
func runScripts(database *sqlx.DB, names ...string) error {
	transaction, err := database.Begin()
	if err != nil {
		return err
	}
	defer transaction.Rollback() //nolint:errcheck // it does nothing after a commit
	for _, name := range names {
		script, err := fs.ReadFile(schema.Assets(), name)
		if err != nil {
			return err
		}
		if _, err := transaction.Exec(string(script)); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return transaction.Commit()
}

// upgradeScripts lists, in order, the server's scripts that lead from a version to this build's.
func upgradeScripts(from schemaVersion) ([]string, error) {
	manifests, err := fs.Glob(schema.Assets(), "sqlite/v3/temporal/versioned/*/manifest.json")
	if err != nil {
		return nil, err
	}
	scripts := map[schemaVersion][]string{}
	for _, name := range manifests {
		data, err := fs.ReadFile(schema.Assets(), name)
		if err != nil {
			return nil, err
		}
		var manifest struct {
			CurrVersion          string
			SchemaUpdateCqlFiles []string
		}
		if err := json.Unmarshal(data, &manifest); err != nil {
			return nil, err
		}
		version, err := parseVersion(manifest.CurrVersion)
		if err != nil {
			return nil, err
		}
		for _, file := range manifest.SchemaUpdateCqlFiles {
			scripts[version] = append(scripts[version], path.Join(path.Dir(name), file))
		}
	}
	var names []string
	for _, version := range slices.Sorted(maps.Keys(scripts)) {
		if version > from {
			names = append(names, scripts[version]...)
		}
	}
	return names, nil
}

// readSchema returns a database's version, and the statements that define its tables, indexes and triggers.
func readSchema(path string, prepare func(*sqlx.DB) error) (version schemaVersion, definition string, err error) {
	err = withDatabase(path, func(database *sqlx.DB) error {
		if err := prepare(database); err != nil {
			return err
		}
		return database.QueryRow(`
			SELECT (SELECT user_version FROM pragma_user_version), coalesce(group_concat(sql, ';' ORDER BY name), '')
			FROM sqlite_schema WHERE name NOT LIKE 'sqlite_%'`).Scan(&version, &definition)
	})
	return cmp.Or(version, unrecordedVersion), definition, err
}

// checkSchema reports whether a database needs migrating, and refuses one of a later version. It compares
// the definitions too, because Temporal changes the visibility tables without raising a version.
func checkSchema(path string) (version schemaVersion, outdated bool, err error) {
	version, definition, err := readSchema(path, (*sqlx.DB).Ping)
	if err != nil {
		return 0, false, fmt.Errorf("%s cannot be read; move it away to start with no jobs: %w", path, err)
	}
	ourVersion, ourDefinition, err := readSchema(":memory:", createSchema)
	if err != nil {
		return 0, false, err
	}
	if version > ourVersion {
		return 0, false, fmt.Errorf("%s has Temporal's schema %v, and this build's is %v: %w",
			path, version, ourVersion, errNewer)
	}
	return version, version < ourVersion || definition != ourDefinition, nil
}
