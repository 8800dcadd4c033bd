package embedded

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jmoiron/sqlx"
)

var errNewer = errors.New("a newer requant wrote it; run that one, or set another REQUANT_HOME")

// migrate writes the jobs of the database at path into draft, with this build's schema.
//
// The server's own upgrade scripts run on a scratch copy. They do not cover the visibility tables,
// whose stored generated columns ALTER TABLE cannot add, so the rows then move into new tables.
func migrate(path string, version schemaVersion, scratch, draft string) error {
	scripts, err := upgradeScripts(version)
	if err != nil {
		return err
	}
	if err := execOn(path, "VACUUM INTO ?", "file:"+escape(scratch)); err != nil {
		return err
	}
	if err := withDatabase(scratch, func(old *sqlx.DB) error { return runScripts(old, scripts...) }); err != nil {
		return err
	}
	if err := withDatabase(draft, func(fresh *sqlx.DB) error { return fill(fresh, scratch) }); err != nil {
		return err
	}
	// Leaving WAL mode removes the log, which SQLite would otherwise apply to the new file.
	// It fails while another program has the database open.
	return execOn(path, "PRAGMA journal_mode = delete")
}

func execOn(path, statement string, args ...any) error {
	return withDatabase(path, func(database *sqlx.DB) error {
		_, err := database.Exec(statement, args...)
		return err
	})
}

// fill gives an empty database the current schema, and the rows of the database at source.
// Full-text indexes are not copied, since triggers rebuild them.
func fill(fresh *sqlx.DB, source string) error {
	if err := createSchema(fresh); err != nil {
		return err
	}
	if _, err := fresh.Exec("ATTACH ? AS old", "file:"+escape(source)); err != nil {
		return err
	}
	const oldColumns = `
		FROM pragma_table_list AS t, pragma_table_xinfo(t.name, 'old') AS c
		WHERE t.schema = 'old' AND t.type = 'table' AND t.name NOT LIKE 'sqlite_%'`
	var unknown, copies []string
	err := fresh.Select(&unknown, `SELECT t.name || '.' || c.name`+oldColumns+`
		AND c.name NOT IN (SELECT name FROM pragma_table_xinfo(t.name, 'main'))`)
	if err != nil {
		return err
	}
	if len(unknown) > 0 {
		return fmt.Errorf("this build has no column %s: %w", unknown[0], errNewer)
	}
	// A generated column counts as hidden. REPLACE overwrites the rows that the schema itself inserts.
	// An upgrade script may leave NULL in a blob that a new table requires; the server reads an empty one alike.
	err = fresh.Select(&copies, `
		SELECT format('REPLACE INTO main."%w" (%s) SELECT %s FROM old."%w"',
			tbl, group_concat(col), group_concat(value), tbl)
		FROM (
			SELECT t.name AS tbl, format('"%w"', c.name) AS col, format(iif(
				(SELECT "notnull" AND type LIKE '%BLOB' FROM pragma_table_xinfo(t.name, 'main') WHERE name = c.name),
				'coalesce("%w", zeroblob(0))', '"%w"'), c.name) AS value`+oldColumns+` AND c.hidden = 0)
		GROUP BY tbl`)
	if err != nil {
		return err
	}
	_, err = fresh.Exec("BEGIN;" + strings.Join(append(copies, "COMMIT"), ";"))
	return err
}
