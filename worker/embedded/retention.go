package embedded

import (
	"database/sql"
	"encoding/json"
	"errors"
	"time"

	"github.com/jmoiron/sqlx"
	"go.temporal.io/sdk/client"
	enumsspb "go.temporal.io/server/api/enums/v1"
	persistencespb "go.temporal.io/server/api/persistence/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
)

// retention means forever: the server sets no timer that is more than 99 years away.
const retention = 100 * 365 * 24 * time.Hour

// keepJobs makes the jobs in a database stay until the user deletes them. A namespace keeps the
// retention that it was created with, and each job got a timer for its deletion when it ended.
func keepJobs(database *sqlx.DB) error {
	var data []byte
	err := database.QueryRow("SELECT data FROM namespaces WHERE name = ?", client.DefaultNamespace).Scan(&data)
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	}
	if err != nil {
		return err
	}
	var namespace persistencespb.NamespaceDetail
	err = proto.Unmarshal(data, &namespace)
	if err != nil || namespace.GetConfig().GetRetention().AsDuration() == retention {
		return err
	}
	// The timers go first, so that after a crash the next start still finds the old retention and tries again.
	timers, err := deletionTimers(database, namespace.GetInfo().GetId())
	if err != nil {
		return err
	}
	list, err := json.Marshal(timers)
	if err != nil {
		return err
	}
	const deleteTimers = "DELETE FROM timer_tasks WHERE rowid IN (SELECT value FROM json_each(?))"
	if _, err := database.Exec(deleteTimers, string(list)); err != nil {
		return err
	}
	namespace.Config.Retention = durationpb.New(retention)
	if data, err = proto.Marshal(&namespace); err != nil {
		return err
	}
	_, err = database.Exec("UPDATE namespaces SET data = ? WHERE name = ?", data, client.DefaultNamespace)
	return err
}

// deletionTimers returns the row ids of the timers that would delete a namespace's ended jobs.
func deletionTimers(database *sqlx.DB, namespaceID string) (ids []int64, err error) {
	var rows []struct {
		ID   int64
		Data []byte
	}
	if err := database.Select(&rows, "SELECT rowid AS id, data FROM timer_tasks"); err != nil {
		return nil, err
	}
	for _, row := range rows {
		var timer persistencespb.TimerTaskInfo
		if err := proto.Unmarshal(row.Data, &timer); err != nil {
			return nil, err
		}
		if timer.GetTaskType() == enumsspb.TASK_TYPE_DELETE_HISTORY_EVENT && timer.GetNamespaceId() == namespaceID {
			ids = append(ids, row.ID)
		}
	}
	return ids, nil
}
