package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"go.temporal.io/sdk/log"

	"github.com/requant-project/requant/workflows"
)

func (a *app) replayCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "replay HISTORY.json",
		Short: "Check that this build can take over a job from its history",
		Example: "  temporal workflow show --workflow-id ID --output json > history.json\n" +
			"  requant replay history.json",
		Args: arguments("HISTORY.json"),
		RunE: func(_ *cobra.Command, args []string) error {
			history, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer history.Close()
			if err := workflows.Replay(log.NewStructuredLogger(a.logger(silent)), history); err != nil {
				return fmt.Errorf("%s does not replay on this build: %w", args[0], err)
			}
			return a.print(map[string]bool{"passed": true}, func() {
				fmt.Println("The history replays: this build can take the job over.")
			})
		},
	}
}
